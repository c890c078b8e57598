"""Laid-out rows as lines of JSON in the trace event format."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import polars as pl

from ranktrace.publish.timeline.layout import Layout

_NOTES_PROCESS = 1_000_000


def names(layout: Layout) -> pl.Series:
    def metadata(rows: pl.DataFrame, kind: str, **where: str) -> list[pl.Series]:
        values = {"name": pl.struct(name="label"), "sort_index": pl.struct(sort_index=kind)}
        return [
            _lines(rows, "M", None, name=pl.lit(f"{kind}_{key}"), args=value, **where)
            for key, value in values.items()
        ]

    return pl.concat(
        [
            *metadata(layout.processes, "process", pid="process"),
            *metadata(layout.threads, "thread", pid="process", tid="thread"),
        ]
    )


def omissions(left_out: Sequence[str]) -> pl.Series:
    """The metadata's notes once more, where someone who looks at the picture sees them."""
    where = {"pid": _NOTES_PROCESS, "tid": _NOTES_PROCESS}
    label = {"ph": "M", "name": "process_name", "args": {"name": "Left out of this timeline"}}
    notes = [{"ph": "i", "s": "t", "cat": "note", "name": note, "ts": 0} for note in left_out]
    listed: list[dict[str, Any]] = [label, *notes] if notes else []
    return pl.Series([json.dumps(event | where) for event in listed], dtype=pl.String)


def slices(rows: pl.DataFrame) -> pl.Series:
    start, duration = pl.col("start_ns"), pl.col("duration_ns")
    wait = pl.col("wait_ns").clip(0, duration)
    split = rows.filter(pl.col("wait_ns").is_not_null()).with_columns(args=pl.lit(None, pl.String))
    parts = pl.concat(
        [
            rows,
            split.filter(wait > 0).with_columns(name=pl.lit("wait"), duration_ns=wait),
            split.filter(wait < duration).with_columns(
                name=pl.lit("transfer"), start_ns=start + wait, duration_ns=duration - wait
            ),
        ]
    )
    return _lines(
        parts,
        "X",
        raw={"ts": _microseconds(start), "dur": _microseconds(duration), "args": pl.col("args")},
        cat="category",
        name="name",
        pid="process",
        tid="thread",
    )


def flows(rows: pl.DataFrame) -> pl.Series:
    """One arrow through the ranks of a collective, in the order in which they arrived."""
    key = ("run", "capture", "call")
    position = pl.int_range(pl.len()).over(key)
    members = (
        rows.filter(pl.col("call").is_not_null(), pl.col("duration_ns") > 0)
        .filter(pl.len().over(key) > 1)
        .sort(*key, "start_ns", "process")
        .with_columns(
            id=pl.struct(key).rle_id() + 1,
            phase=pl.when(position == 0)
            .then(pl.lit("s"))
            .when(position == pl.len().over(key) - 1)
            .then(pl.lit("f"))
            .otherwise(pl.lit("t")),
        )
    )
    return _lines(
        members,
        pl.col("phase"),
        raw={"ts": _microseconds(pl.col("start_ns"))},
        cat=pl.lit("arrival"),
        name=pl.lit("arrival"),
        id="id",
        bp=pl.lit("e"),
        pid="process",
        tid="thread",
    )


def counters(rows: pl.DataFrame) -> pl.Series:
    raw = {"ts": _microseconds(pl.col("start_ns"))}
    return _lines(rows, "C", raw=raw, name="name", pid="process", args=pl.struct("value"))


def _lines(
    rows: pl.DataFrame,
    phase: str | pl.Expr,
    raw: dict[str, pl.Expr] | None = None,
    **members: str | pl.Expr,
) -> pl.Series:
    """`raw` members are JSON already, and absent where null."""
    if rows.is_empty():
        return pl.Series(dtype=pl.String)
    fields = rows.select(ph=pl.lit(phase) if isinstance(phase, str) else phase, **members)
    encoded = fields.to_struct().struct.json_encode().str.strip_suffix("}")
    extra = [pl.lit(f',"{key}":') + value for key, value in (raw or {}).items()]
    return rows.select(pl.concat_str(encoded, *extra, pl.lit("}"), ignore_nulls=True)).to_series()


def _microseconds(nanoseconds: pl.Expr) -> pl.Expr:
    fraction = (nanoseconds % 1000).cast(pl.String).str.zfill(3)
    return (nanoseconds // 1000).cast(pl.String) + "." + fraction
