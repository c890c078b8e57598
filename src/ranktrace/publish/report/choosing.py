"""Which runs and ranks to draw when there are more than a page can show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import polars as pl

from ranktrace.publish.published import Published
from ranktrace.publish.report.blocks import Note

MOST_RUNS = 3


def in_run(published: Published, run: str) -> str:
    return f" in {run}" if len(published.manifest.runs) > 1 else ""


def choose_runs(
    published: Published, runs: Iterable[str], most: int = MOST_RUNS, first: Sequence[str] = ()
) -> list[str]:
    """Those of `first`, then runs with findings, then in the order given."""
    given = dict.fromkeys(runs)
    preferred = [*first, *(finding.run for finding in published.findings)]
    return [run for run in dict.fromkeys([*preferred, *given]) if run in given][:most]


def runs_left_out(shown: Sequence[str], total: int, then: str = "the first") -> Iterator[Note]:
    if total > len(shown):
        yield Note(
            f"{len(shown)} of {total:,} runs shown: those with findings, then {then}. "
            "The tables have them all."
        )


def culprits(published: Published, run: str) -> list[int]:
    ranks = (rank for found in published.findings if found.run == run for rank in found.ranks)
    return list(dict.fromkeys(ranks))


def extremes(rows: pl.DataFrame, measures: Sequence[pl.Expr], most: int) -> pl.DataFrame:
    """The rows with the highest values, taken from each measure in turn, in their own order."""
    if rows.height <= most:
        return rows
    orders = rows.select(
        measure.arg_sort(descending=True, nulls_last=True).head(most).alias(str(at))
        for at, measure in enumerate(measures)
    )
    return rows[sorted(list(dict.fromkeys(chain.from_iterable(orders.rows())))[:most])]
