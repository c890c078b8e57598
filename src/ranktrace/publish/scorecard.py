"""The fault lab's part of summary.md."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from ranktrace.publish.markdown import counted, table
from ranktrace.publish.published import Published

_MOST_ROWS = 30


def headline(scorecard: pl.DataFrame) -> tuple[str, str]:
    every, healthy = (
        scorecard.filter(cause=name).row(0, named=True) for name in ("all", "healthy")
    )
    not_run = (
        f" {counted(every['not_run'], 'case')} could not run here." if every["not_run"] else ""
    )
    return (
        f"Diagnosis was right in {every['right']} of {counted(every['cases'], 'lab case')}.",
        f"{counted(healthy['false_alarms'], 'false alarm')} in "
        f"{counted(healthy['cases'], 'healthy case')}.{not_run}",
    )


def section(published: Published) -> Iterator[str]:
    if not published.rows("scorecard"):
        return
    yield (
        "Every fault here was injected on purpose. A cause is right when it is named with exactly "
        "its ranks. `healthy` and `all` count whole cases, in which nothing else may be reported."
    )
    columns = {
        "Cause": pl.col("cause"),
        "Right": pl.format("{} of {}", "right", "cases"),
        "Not run": pl.col("not_run").replace(0, None),
        "False alarms": pl.col("false_alarms"),
        "Innocent rank blamed": pl.col("innocent_blamed"),
        "Smallest detected": _sized("smallest_detected"),
        "Largest missed": _sized("largest_missed"),
        "Instruments needed": pl.col("instruments_needed"),
    }
    rows = published.scan("scorecard").select(**columns).collect().rows()
    yield table(list(columns), rows, _MOST_ROWS, "tables/scorecard.csv")

    columns = {
        "Case": pl.col("run"),
        "Injected": pl.concat_str("cause", "ranks", separator=" ", ignore_nulls=True),
        "How": pl.concat_str("variant", _sized("size"), separator=", ", ignore_nulls=True),
        "Found": pl.coalesce(pl.lit("not run: ") + pl.col("detail"), "found", pl.lit("nothing")),
    }
    cases = published.scan("lab_cases").filter(pl.col("outcome") != "right")
    if rows := cases.select(**columns).collect().rows():
        yield "### Cases that were wrong or not run"
        yield table(list(columns), rows, _MOST_ROWS, "tables/lab_cases.csv")


def _sized(column: str) -> pl.Expr:
    return pl.format("{} {}", pl.col(column).cast(pl.Int64), "unit")
