"""`cuda_gpu_trace` has every kernel but no process and no launch. Other reports can tell them."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl


def find_owners(work: pl.LazyFrame, marks: pl.LazyFrame) -> pl.DataFrame:
    """The `pid` on each `holder`'s `device` that has only one, and the `witness` that says so.

    GPU work (`holder`, `start`, `device`) starts when a mark (`holder`, `start`, `pid`) does: the
    same kernel in another report, or the projection of a range that begins with it.
    """
    marks = marks.select("start", "pid", witness="holder").drop_nulls().unique()
    starts = (
        work.select("holder", "start", "device")
        .drop_nulls()
        .unique()
        .unique(["holder", "start"], keep="none")
    )
    met = pl.col("met").sum().over("holder", "witness", "pid")
    return (
        starts.join(marks, on="start")
        .group_by("holder", "device", "witness", "pid")
        .len("met")
        .join(marks.group_by("witness", "pid").len("marks"), on=["witness", "pid"])
        # Among millions of rows of different captures, a few start together by chance.
        .filter(met * 2 >= pl.col("marks"))
        .filter(pl.col("pid").n_unique().over("holder", "device") == 1)
        .select("holder", "device", "pid", "witness")
        .sort(pl.all())
        .collect(engine="streaming")
    )


def fill_from(
    work: pl.LazyFrame, others: pl.LazyFrame, keys: Sequence[str], columns: Sequence[str]
) -> pl.LazyFrame:
    """Fill the empty cells of `columns` from the first row of `others` with the same keys."""
    given = others.select(*keys, *columns).unique(keys, keep="first", maintain_order=True)
    return (
        work.join(given, on=keys, how="left", suffix="_given", maintain_order="left")
        .with_columns(pl.coalesce(name, f"{name}_given") for name in columns)
        .drop(f"{name}_given" for name in columns)
    )
