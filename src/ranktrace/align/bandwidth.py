"""Algorithm and bus bandwidth, by nccl-tests' formulas."""

from __future__ import annotations

import polars as pl

from ranktrace.ops import POINT_TO_POINT, bus_factor
from ranktrace.store import Tables, TableWriter

_SIZE = ("op", "dtype", "bytes", "nranks")
_OP = pl.when(pl.col("op").is_in(POINT_TO_POINT)).then(pl.lit("send_recv")).otherwise("op")
_FROM_PROBE = pl.col("sources").str.starts_with("probe")
_RATIO_TOLERANCE = 0.002


def compute_bandwidth(tables: Tables, out: TableWriter) -> None:
    for timed in (_probe(tables), _other_workloads(tables), _nccl_tests(tables)):
        out.write("bandwidth", _with_bandwidth(timed))


def _probe(tables: Tables) -> pl.DataFrame:
    """A call takes as long as its slowest rank: the root of a broadcast returns early."""
    calls = (
        tables.scan("measurement_summary")
        .filter(~pl.col("warmup").fill_null(False), pl.col("duration_us").is_not_null())
        .with_columns(op=_OP)
        .group_by(*_SIZE, "group", "iteration")
        .agg(time_us=pl.col("duration_us").max())
        .group_by(_SIZE)
        .agg(pl.col("time_us").median(), calls=pl.len())
        .collect()
    )
    if calls.is_empty():
        return calls
    choices = _choices(tables.scan("collectives").filter(_FROM_PROBE).with_columns(op=_OP), _SIZE)
    return (
        calls.join(choices, on=_SIZE, how="left", nulls_equal=True)
        .with_columns(source=pl.lit("probe"))
        .sort(_SIZE)
    )


def _other_workloads(tables: Tables) -> pl.DataFrame:
    """Time spent waiting for a late rank says nothing of the links, so only transfer counts."""
    size = ("source", *_SIZE)
    rows = (
        tables.scan("collectives")
        .filter(pl.col("transfer_ns").is_not_null(), pl.col("bytes") > 0, pl.col("nranks") > 1)
        .filter(~_FROM_PROBE, pl.col("op") != "barrier")
        .with_columns(op=_OP, source="timed_by")
    )
    calls = (
        rows.group_by("call")
        .agg(
            pl.col("source", "op", "dtype", "nranks").min(),
            # The ranks of an uneven all-to-all send different amounts.
            pl.col("bytes").mean().round().cast(pl.Int64),
            time_us=pl.col("transfer_ns").max() / 1e3,
        )
        .group_by(size)
        .agg(pl.col("time_us").median(), calls=pl.len())
        .collect(engine="streaming")
    )
    if calls.is_empty():
        return calls
    return calls.join(_choices(rows, size), on=size, how="left", nulls_equal=True).sort(size)


def _choices(rows: pl.LazyFrame, by: tuple[str, ...]) -> pl.DataFrame:
    """What NCCL chose for these calls; several choices are joined by +."""
    words = pl.col("algorithm", "protocol", "transport")
    return (
        rows.select(*by, words, "channels")
        .unique()
        .collect(engine="streaming")
        .group_by(by)
        .agg(
            words.drop_nulls().str.split("+").explode().drop_nulls().unique().sort().str.join("+"),
            channels=pl.when(pl.col("channels").n_unique() == 1).then(pl.col("channels").first()),
        )
        .with_columns(words.replace("", None))
    )


def _nccl_tests(tables: Tables) -> pl.DataFrame:
    """Old releases do not name the operation. Their printed figures still show its factor."""
    ratio = (pl.col("busbw_gb_s").sum() / pl.col("algbw_gb_s").sum()).over("file", "test")
    share = (pl.col("nranks") - 1) / pl.col("nranks")
    fitting = (
        pl.when((ratio - factor).abs() < _RATIO_TOLERANCE).then(factor)
        for factor in (pl.lit(1.0), share, 2 * share)
    )
    return tables.get("nccl_tests").select(
        *_SIZE, "placement", "time_us", source=pl.lit("nccl_tests"), implied=pl.coalesce(fitting)
    )


def _with_bandwidth(timed: pl.DataFrame) -> pl.DataFrame:
    if timed.is_empty():
        return timed
    kinds = timed.select("op", "nranks").unique().drop_nulls().filter(pl.col("nranks") > 0)
    factors = pl.Series("factor", [bus_factor(*kind) for kind in kinds.iter_rows()], pl.Float64)
    algbw = pl.when(pl.col("time_us") > 0).then(pl.col("bytes") / pl.col("time_us") / 1e3)
    return (
        timed.with_columns(implied=timed.get_column("implied", default=None))
        .join(kinds.with_columns(factors), on=["op", "nranks"], how="left", maintain_order="left")
        .with_columns(algbw_gb_s=algbw, busbw_gb_s=algbw * pl.coalesce("factor", "implied"))
        .drop("factor", "implied")
    )
