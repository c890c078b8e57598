"""An all-to-all reaches NCCL as a send and a receive for each rank in turn: make it one call."""

from __future__ import annotations

import polars as pl

# Rows carry `stream`, whose calls are adjacent and in order, and `partner`, the peer's position.
_STEP = pl.when(pl.col("op").is_in(["send", "recv"])).then(
    2 * pl.col("partner") + (pl.col("op") == "recv")
)


def with_rounds(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `round`, which counts runs of send 0, recv 0, send 1, ..., and `steps`, their lengths."""
    goes_on = (_STEP.diff() == 1) & (pl.col("stream") == pl.col("stream").shift())
    rounds = rows.with_columns(round=(~goes_on.fill_null(False)).cum_sum(), step=_STEP)
    if not rounds["step"].eq(0).any():
        return rounds.with_columns(steps=pl.lit(None, pl.Int64))
    from_first_rank = pl.col("step").first() == 0
    return rounds.with_columns(steps=pl.when(from_first_rank).then(pl.len()).over("round"))


def fold_rounds(rows: pl.DataFrame) -> pl.DataFrame:
    """Where the group's size is not known, a round can also be a batch of sends and receives."""
    steps, nranks = pl.col("steps"), pl.col("nranks")
    whole = (steps == 2 * nranks).fill_null((steps >= 4) & (steps % 2 == 0)).fill_null(False)
    if rows.select(whole.any()).item():
        sent = pl.col("bytes").filter(pl.col("op") == "send").sum().over("round")
        name = pl.when(nranks.is_null()).then(pl.lit("send_recv")).otherwise(pl.lit("all_to_all"))
        rows = rows.with_columns(
            op=pl.when(whole).then(name).otherwise("op"),
            bytes=pl.when(whole).then(sent).otherwise("bytes"),
            elements=pl.when(~whole).then("elements"),
        ).filter(~whole | (pl.col("step") == 0))
    return rows.drop("round", "step", "steps")
