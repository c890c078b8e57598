"""Which rows of `bandwidth` the summary and the report show, and how launches are pooled."""

from __future__ import annotations

import polars as pl

from ranktrace.publish.published import Published

TIME_SPENT_US = (pl.col("time_us") * pl.col("calls").fill_null(1)).sum()


def shown_rows(published: Published) -> pl.LazyFrame:
    """Where the probe timed the calls itself, the other sources only repeat it."""
    is_probe = pl.col("source").eq_missing("probe")
    return published.scan("bandwidth").filter(is_probe | ~is_probe.any().over("run"))


def rate_at_median_time(column: str) -> pl.Expr:
    """Of an even number of launches, the median time lies at the middle rates' harmonic mean."""
    low, high = (pl.col(column).quantile(0.5, way) for way in ("lower", "higher"))
    return (2 / (1 / low + 1 / high)).alias(column)
