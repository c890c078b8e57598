"""Their sections of summary.md."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from ranktrace.publish.compared import wording
from ranktrace.publish.compared.wording import config_of, interval, percent, subject
from ranktrace.publish.markdown import bullets, counted, size, table, text
from ranktrace.publish.published import Published

_MOST_ROWS = 40
_MOST_ITEMS = 15
_PLACES_SHOWN = 4
_WORST_FIRST = ("worse", "better", "inconclusive", "same")


def overhead(published: Published) -> Iterator[str]:
    rows = published.scan("overhead").collect()
    if rows["debug_config"].n_unique() < 2:
        return
    header = ["Config", "Measure", "Slowdown", "95% interval", "Launches", "Seconds"]
    header += ["MB written", "Notes"]
    cells = [
        [
            config_of(row),
            (row["metric"] or "").replace("_", " "),
            "(plain run)" if row["is_plain"] else percent(row["slowdown_pct"]),
            interval(row["slowdown_low_pct"], row["slowdown_high_pct"]),
            row["launches"],
            row["seconds"],
            row["bytes_written"] and row["bytes_written"] / 1e6,
            row["detail"],
        ]
        for row in rows.iter_rows(named=True)
    ]
    yield table(header, cells, _MOST_ROWS, published.file("overhead"))
    if (rows["slowdown_pct"].is_not_null() & rows["slowdown_low_pct"].is_null()).any():
        yield "A slowdown without an interval may be noise: raise `repeats` to tell."


def ranking(published: Published) -> Iterator[str]:
    rows, file = published.scan("ranking").collect(), published.file("ranking")
    if lines := wording.winners(rows):
        yield bullets([text(line) for line in lines], _MOST_ROWS, file)
    is_alone = pl.col("verdict") == "alone"
    if rows.filter(is_alone).height:
        yield "A variant is `alone` if no other one finished with the same ranks and arguments."
    # The section on bandwidth has the times of calls.
    listed = rows.filter(~is_alone | pl.col("op").is_null())
    shown = listed.filter(pl.col("position") <= _PLACES_SHOWN)
    header = ["Timed", "Place", "Settings", "Run", "Time (us)", "Behind", "Interval", "Verdict"]
    cells = [
        [
            wording.contest_name(row, rows) if row["position"] == 1 else None,
            None if row["verdict"] == "alone" else row["position"],
            row["settings"],
            row["run"],
            row["time_us"],
            percent(row["behind_pct"]),
            interval(row["behind_low_pct"], row["behind_high_pct"]),
            row["verdict"],
        ]
        for row in shown.iter_rows(named=True)
    ]
    if cells:
        yield table(header, cells, _MOST_ROWS, file)
    if shown.height < listed.height:
        yield f"Places after the first {_PLACES_SHOWN} are in `{file}`."


def correctness(published: Published) -> Iterator[str]:
    rows = _comparison(published, "correctness")
    faults = rows.filter(wording.IS_FAULT)["cause"]
    if len(faults):
        yield bullets([text(cause) for cause in faults], _MOST_ITEMS, published.file("comparison"))
    cells = [
        [
            str(metric).replace("_", " ").capitalize(),
            *(
                f"{own[side].sum():.0f} of {runs}"
                if (runs := own[f"{side}_launches"].sum())
                else "not observed"
                for side in ("base", "new")
            ),
        ]
        for (metric,), own in rows.group_by("metric", maintain_order=True)
    ]
    if cells:
        yield table(["Runs", "BASE", "NEW"], cells, _MOST_ROWS, "")


def path(published: Published) -> Iterator[str]:
    rows = _comparison(published, "path")
    differing = (
        rows.filter(pl.col("base_text").ne_missing(pl.col("new_text")))
        .sort(pl.col("cause").is_null(), maintain_order=True)
        .group_by("metric", "op", "base_text", "new_text", maintain_order=True)
        .agg(pl.col("run").unique(maintain_order=True), least=pl.min("bytes"), most=pl.max("bytes"))
    )
    cells = [
        [
            row["metric"],
            row["op"],
            " to ".join(dict.fromkeys(filter(None, map(size, (row["least"], row["most"]))))),
            *(row[name] or "(not observed)" for name in ("base_text", "new_text")),
            ", ".join(row["run"]) if len(row["run"]) < rows["run"].n_unique() else None,
        ]
        for row in differing.iter_rows(named=True)
    ]
    if cells:
        header = ["What", "Operation", "Sizes", "BASE", "NEW", "Only in"]
        yield table(header, cells, _MOST_ROWS, published.file("comparison"))
    rest = rows.filter(~pl.col("metric").is_in(differing["metric"].to_list()))
    for label, verdict in (("Unchanged", "same"), ("Hidden on both sides", "inconclusive")):
        names = rest.filter(pl.col("verdict") == verdict)["metric"].unique(maintain_order=True)
        if len(names):
            yield f"{label}: {text(', '.join(names), 900)}."


def speed(published: Published) -> Iterator[str]:
    rows, file = _comparison(published, "speed"), published.file("comparison")
    several = rows["run"].n_unique() > 1
    times = rows.filter(wording.IS_COMPARED).sort(
        pl.col("verdict").cast(pl.Enum(_WORST_FIRST)), maintain_order=True
    )
    header = ["Timed", "Config", "BASE (us)", "NEW (us)", "Change", "Interval", "Launches"]
    header += ["Verdict", "Repeats needed", "Cause", "Notes"]
    cells = [
        [
            subject(row),
            config_of(row) if several else None,
            row["base"],
            row["new"],
            percent(row["change_pct"]),
            interval(row["change_low_pct"], row["change_high_pct"]),
            f"{row['base_launches']} and {row['new_launches']}",
            row["verdict"],
            row["repeats_needed"],
            row["cause"],
            row["detail"] if row["change_low_pct"] is not None else None,
        ]
        for row in times.iter_rows(named=True)
    ]
    if cells:
        yield table(header, cells, _MOST_ROWS, file)
    if times["change_low_pct"].is_not_null().any():
        yield "A positive change is slower. All intervals hold together with 95% confidence."
    if times["change_low_pct"].is_null().any():
        yield "One launch does not show the noise, so such a row has no interval and no verdict."
    items = [
        f"{counted(left.height, 'row')}, such as {text(subject(left.row(0, named=True)))}: "
        f"{text(detail)}"
        for (detail,), left in rows.filter(wording.IS_NOT_COMPARED).group_by(
            "detail", maintain_order=True
        )
    ]
    if items:
        yield "Not compared:"
        yield bullets(items, _MOST_ITEMS, file)


def _comparison(published: Published, aspect: str) -> pl.DataFrame:
    return published.scan("comparison").filter(pl.col("aspect") == aspect).collect()
