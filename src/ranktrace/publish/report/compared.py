"""Launches held against each other: two results, the variants of a sweep, the instruments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from ranktrace.publish.compared import wording
from ranktrace.publish.compared.wording import config_of, interval, percent, subject
from ranktrace.publish.markdown import counted
from ranktrace.publish.plots import colours, scales
from ranktrace.publish.plots.bars import Estimate, intervals
from ranktrace.publish.published import Published
from ranktrace.publish.report.blocks import Block, Figure, Note, Status, grid
from ranktrace.publish.report.choosing import extremes

Row = Mapping[str, Any]

_MOST_ROWS = 40
_MOST_CONTESTS = 12
_MOST_PLACES = 10
_VERDICTS = {
    "worse": colours.VERMILION,
    "better": colours.BLUE,
    "inconclusive": colours.GREY,
    "same": colours.MUTED,
}
_PLACES = {"winner": colours.BLUE, "contender": colours.SKY, "slower": colours.VERMILION}
_NO_INTERVAL = "A dot without a line has no interval: one launch does not show the noise."


def comparison(published: Published) -> Iterator[Block]:
    if not published.rows("comparison"):
        return
    rows, file = published.scan("comparison").collect(), published.file("comparison")
    if faults := rows.filter(wording.IS_FAULT).to_dicts():
        cells = [[Status("worse", "bad"), row["cause"]] for row in faults]
        yield grid(["Verdict", "What went wrong"], cells, title="Correctness", file=file)
    changed = (
        rows.filter(wording.IS_PATH_CHANGE)
        .group_by("metric", "op", "base_text", "new_text", maintain_order=True)
        .agg(least=pl.min("bytes"), most=pl.max("bytes"))
    )
    if changed.height:
        cells = [
            [metric, op, least and scales.size(least), most and scales.size(most), base, new]
            for metric, op, base, new, least, most in changed.rows()
        ]
        header = ["What", "Operation", "From", "To", "BASE", "NEW"]
        yield grid(header, cells, title="Changes on the path", file=file)
    yield from _speed(rows.filter(wording.IS_COMPARED), file)
    if left := rows.filter(wording.IS_NOT_COMPARED).height:
        yield Note(f"{counted(left, 'row')} could not be compared: `{file}` says why.")


def _speed(times: pl.DataFrame, file: str | None) -> Iterator[Block]:
    if times.is_empty():
        return
    several = times["run"].n_unique() > 1
    order = pl.col("verdict").cast(pl.Enum(list(_VERDICTS)))
    first = times.with_row_index().sort(order, -pl.col("change_pct").abs(), "index")
    shown = first.head(_MOST_ROWS).sort(order, "index").to_dicts()

    def label(row: Row) -> str:
        return f"{subject(row)}, {config_of(row)}" if several else subject(row)

    estimates = [
        _estimate(label(row), row, "change", _VERDICTS[row["verdict"]], row["verdict"])
        for row in shown
    ]
    axis = "change in time from BASE to NEW (%), slower to the right"
    largest = max(estimates, key=lambda estimate: abs(estimate.value or 0))
    yield Figure(
        intervals("Change in time", estimates, axis, scales.percent_change),
        f"The largest change shown is that of {largest.label}: {largest.remark}.",
        "comparison",
    )
    if len(shown) < times.height:
        yield Note(f"{len(shown)} of {times.height:,} rows: the worse first, then the better.")
    if any(estimate.low is None for estimate in estimates):
        yield Note(_NO_INTERVAL)
    cells = [
        [
            label(row),
            *(row[side] for side in ("base", "new", "verdict", "repeats_needed", "cause")),
        ]
        for row in shown
    ]
    yield grid(
        ["Timed", "BASE (µs)", "NEW (µs)", "Verdict", "Repeats needed", "Cause"], cells, file=file
    )


def ranking(published: Published) -> Iterator[Block]:
    if not published.rows("ranking"):
        return
    rows = published.scan("ranking").collect()
    contests = rows.filter(pl.col("verdict") != "alone").sort("contest", "position")
    parts = contests.partition_by("contest")
    parts.sort(key=lambda part: part["verdict"][0] != "winner")
    for at, part in enumerate(parts[:_MOST_CONTESTS]):
        places = part.to_dicts()
        shown = places if len(places) <= _MOST_PLACES else [*places[: _MOST_PLACES - 1], places[-1]]
        estimates = [_place(row) for row in shown]
        name = wording.contest_name(places[0], rows)
        axis = "time beyond that of the first (%)"
        first = places[0]
        outcome = (
            f"{first['settings']} is the fastest"
            if first["verdict"] == "winner"
            else "no setting wins by more than the noise"
        )
        yield Figure(
            intervals(f"Time of {name}", estimates, axis, scales.percent_change),
            f"Of {len(places):,} variants, {outcome}.",
            None if at else "ranking",
        )
    if len(parts) > _MOST_CONTESTS:
        yield Note(
            f"{_MOST_CONTESTS} of {len(parts):,} rankings, those with a winner first. "
            f"`{published.file('ranking')}` has them all."
        )
    # The section on bandwidth has the times of calls.
    alone = rows.filter(pl.col("verdict") == "alone", pl.col("op").is_null()).to_dicts()
    if alone:
        cells = [[subject(row), config_of(row), row["time_us"], row["launches"]] for row in alone]
        title = "Not ranked: no other variant finished the same work"
        header = ["Timed", "Variant", "Time (µs)", "Launches"]
        yield grid(header, cells, title=title, file=published.file("ranking"))


def _place(row: Row) -> Estimate:
    label = f"{row['position']}. {row['settings'] or row['run']}"
    colour = _PLACES.get(row["verdict"], colours.GREY)
    if row["position"] > 1:
        return _estimate(label, row, "behind", colour, row["verdict"])
    remark = f"{row['verdict']} {scales.duration(row['time_us'] * 1e3)}"
    return Estimate(label, 0, None, None, colour, remark)


def overhead(published: Published) -> Iterator[Block]:
    if not published.rows("overhead"):
        return
    rows = published.scan("overhead").collect()
    if rows["debug_config"].n_unique() < 2:
        return
    measured = rows.filter(pl.col("slowdown_pct").is_not_null(), ~pl.col("is_plain"))
    shown = extremes(measured, [pl.col("slowdown_pct")], _MOST_ROWS)
    estimates = [
        _estimate(config_of(row), row, "slowdown", _cost_colour(row), "")
        for row in shown.iter_rows(named=True)
    ]
    if estimates:
        axis = "slowdown against the plain run (%), with its 95% interval"
        dearest = max(estimates, key=lambda estimate: estimate.value or 0)
        unsure = "" if dearest.low is not None else ", from too few launches to tell it from noise"
        yield Figure(
            intervals("Cost of each debug config", estimates, axis, scales.percent_change),
            f"Against the plain run, {dearest.label} came out highest: {dearest.remark}{unsure}.",
            "overhead",
        )
        unsure = f" {_NO_INTERVAL}" if any(each.low is None for each in estimates) else ""
        cut = f" The {shown.height} highest of {measured.height:,} are drawn."
        yield Note(f"Grey may be noise.{unsure}{cut * (shown.height < measured.height)}")
    cells = [
        [
            config_of(row),
            (row["metric"] or "").replace("_", " "),
            "plain run" if row["is_plain"] else percent(row["slowdown_pct"]),
            *(row[name] for name in ("launches", "seconds")),
            row["bytes_written"] and row["bytes_written"] / 1e6,
            row["detail"],
        ]
        for row in rows.iter_rows(named=True)
    ]
    header = ["Config", "Measure", "Slowdown", "Launches", "Seconds", "MB written", "Notes"]
    yield grid(header, cells, file=published.file("overhead"))


def _cost_colour(row: Row) -> str:
    return colours.VERMILION if (row["slowdown_low_pct"] or 0) > 0 else colours.GREY


def _estimate(label: str, row: Row, measure: str, colour: str, verdict: str) -> Estimate:
    value, low, high = (row[f"{measure}{end}_pct"] for end in ("", "_low", "_high"))
    between = interval(low, high)
    remark = " ".join(filter(None, [verdict, percent(value), between and f"({between})"]))
    return Estimate(label, value, low, high, colour, remark)
