"""Working on a column's distinct values only: most columns repeat a few of them many times."""

from __future__ import annotations

import polars as pl


def codes_of(column: pl.Series) -> pl.Series:
    """Small numbers that are equal where the values are. Null is a value like any other."""
    if column.dtype == pl.String:
        codes = column.cast(pl.Categorical(pl.Categories.random())).to_physical()
    else:
        codes = column.drop_nulls().unique().sort().search_sorted(column)
        codes = codes.set(column.is_null(), None) if column.has_nulls() else codes
    return (codes + 1).fill_null(0)


def number_distinct(codes: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Each row's place among the distinct codes, and the rows where those first occur."""
    first = codes.arg_unique()
    distinct = codes.gather(first)
    size = distinct.max()
    places = pl.zeros(size + 1 if isinstance(size, int) else 0, pl.UInt32, eager=True)
    places.scatter(distinct, pl.int_range(len(first), dtype=pl.UInt32, eager=True))
    return places.gather(codes), first
