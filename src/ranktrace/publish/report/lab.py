"""The fault lab's scorecard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import polars as pl

from ranktrace.publish.plots import bars, colours
from ranktrace.publish.plots.scales import number
from ranktrace.publish.published import Published
from ranktrace.publish.report.blocks import Block, Figure, Status, grid

_OUTCOMES = {"right": colours.BLUE, "wrong": colours.VERMILION, "not run": colours.GREY}
_COUNTS = {
    "cases": "Cases",
    "right": "Right",
    "false_alarms": "False alarms",
    "wrongly_reported": "Wrongly reported",
    "innocent_blamed": "Innocent blamed",
}
_MOST_CASES = 100


def scorecard(published: Published) -> Iterator[Block]:
    rows = published.scan("scorecard").collect().to_dicts()
    causes = [row for row in rows if row["cause"] != "all"]
    stacks = [
        (_name(row), [row["right"], row["cases"] - row["right"], row["not_run"]]) for row in causes
    ]
    missed = ", ".join(f"{name} ({counts[1]})" for name, counts in stacks if counts[1])
    yield Figure(
        bars.stacked("Cause and ranks both right", stacks, _OUTCOMES, "cases", number),
        f"Wrong: {missed}." if missed else "None was wrong.",
        "scorecard",
    )
    header = ["Cause", *_COUNTS.values(), "Smallest detected", "Largest missed", "Needed"]
    cells = [
        [
            _name(row),
            *(row[name] for name in _COUNTS),
            *(_amount(row, name) for name in ("smallest_detected", "largest_missed")),
            row["instruments_needed"],
        ]
        for row in rows
    ]
    yield grid(header, cells, file=published.file("scorecard"))

    cases = published.scan("lab_cases").sort(pl.col("outcome") == "right", maintain_order=True)
    tones = {"right": "good", "wrong": "bad"}
    cells = [
        [
            row["run"],
            Status(row["outcome"].replace("_", " "), tones.get(row["outcome"], "open")),
            _name(row),
            *(row["variant"], row["ranks"], _amount(row, "size"), row["found"], row["detail"]),
        ]
        for row in cases.collect().iter_rows(named=True)
    ]
    if cells:
        header = ["Case", "Outcome", "Injected", "Variant", "Ranks", "Size", "Found", "Detail"]
        file = published.file("lab_cases")
        yield grid(header, cells, title="Cases", file=file, most=_MOST_CASES)


def _name(row: Mapping[str, Any]) -> str:
    return str(row["cause"]).replace("_", " ")


def _amount(row: Mapping[str, Any], column: str) -> str | None:
    return None if row[column] is None else f"{number(row[column])} {row['unit'] or ''}"
