"""What a log's messages do not say themselves: their rank, and the whole size of a decision."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import polars as pl

from ranktrace.align.topology.jobs import PROCESS, Process, ProcessKey

_THREAD = (*PROCESS, "tid")
_KEY_SCHEMA = {"file": pl.String(), "host": pl.String(), "pid": pl.Int64()}
_SHARE_ONLY = (
    (pl.col("kind") == "tuning") & pl.col("bytes").is_null() & pl.col("logged_bytes").is_not_null()
)


def summarize_threads(messages: pl.LazyFrame) -> pl.DataFrame:
    return (
        messages.group_by(*_THREAD, "device")
        .agg(first=pl.min("ordinal"), last=pl.max("ordinal"), shares_only=_SHARE_ONLY.any())
        .drop_nulls(PROCESS)
        .collect(engine="streaming")
    )


def with_ranks(
    messages: pl.LazyFrame, threads: pl.DataFrame, processes: Mapping[ProcessKey, Process]
) -> pl.LazyFrame:
    by_process = [(*key, each.rank) for key, each in processes.items() if each.rank is not None]
    messages = _fill(messages, "rank", by_process, {})
    shared = {key: each for key, each in processes.items() if each.ranks_by_device}
    by_address = defaultdict(set)
    for key, process in shared.items():
        for row in process.communicators:
            by_address[*key, row["comm"]].add(row["rank"])
    named = [(*key, min(ranks)) for key, ranks in by_address.items() if len(ranks) == 1]
    messages = _fill(messages, "rank", named, {"comm": pl.String()})
    # Only a communicator's first rank logs a decision that names its operation.
    leaders = []
    for key, process in shared.items():
        ranks = {row["rank"] for row in process.communicators if row["comm_rank"] == 0}
        if len(ranks) == 1:
            leaders.append((*key, True, ranks.pop()))
    if leaders:
        decision = (pl.col("kind") == "tuning") & pl.col("op").is_not_null()
        messages = messages.with_columns(decision=decision)
        messages = _fill(messages, "rank", leaders, {"decision": pl.Boolean()}).drop("decision")
    # The main thread, or one that changes device, can call for any of the process's ranks.
    steady = threads.drop_nulls("device").filter(
        pl.len().over(_THREAD) == 1, pl.col("tid") != pl.col("pid")
    )
    by_thread = [
        (*key, tid, owner.rank_on(device))
        for *key, tid, device in steady.select(*_THREAD, "device").iter_rows()
        if (owner := shared.get((key[0], key[1], key[2])))
    ]
    return _fill(messages, "rank", by_thread, {"tid": pl.Int64()})


def with_whole_sizes(
    messages: pl.LazyFrame, logged: pl.LazyFrame, processes: Mapping[ProcessKey, Process]
) -> pl.LazyFrame:
    """Since 2.24 a decision gives one rank's share of an all_gather, but not how many ranks."""
    call = [*PROCESS, "op", "logged_bytes"]
    by_call = (
        logged.filter(pl.col("kind") == "coll_info", pl.col("nranks") > 1)
        .select(*PROCESS, "op", "nranks", logged_bytes=pl.col("bytes") // pl.col("nranks"))
        .unique()
        .collect(engine="streaming")
        .filter(pl.len().over(call) == 1)
        .select(*call, "nranks")
    )
    by_process = []
    for key, process in processes.items():
        # Only a communicator's first rank logs decisions, and one of a single rank makes none.
        sizes = {row["nranks"] for row in process.communicators if not row["comm_rank"]} - {1}
        if len(sizes) == 1:
            by_process.append((*key, sizes.pop()))
    messages = messages.with_columns(size=pl.lit(None, pl.Int64))
    messages = _fill(
        messages, "size", by_call.rows(), {"op": pl.String(), "logged_bytes": pl.Int64()}
    )
    messages = _fill(messages, "size", by_process, {})
    size = pl.when(_SHARE_ONLY).then("size")
    return messages.with_columns(
        nranks=pl.coalesce("nranks", size),
        bytes=pl.coalesce("bytes", size * pl.col("logged_bytes")),
    ).drop("size")


def _fill(
    messages: pl.LazyFrame,
    column: str,
    answers: Sequence[tuple[object, ...]],
    further_keys: Mapping[str, pl.DataType],
) -> pl.LazyFrame:
    if not answers:
        return messages
    keys = {**_KEY_SCHEMA, **further_keys}
    found = pl.LazyFrame(answers, {**keys, "found": pl.Int64()}, orient="row")
    joined = messages.join(found, list(keys), "left", maintain_order="left")
    return joined.with_columns(pl.coalesce(column, "found")).drop("found")
