"""A chunk's NCCL messages as typed rows. Each distinct prefix and message is parsed once."""

from __future__ import annotations

from collections import Counter
from typing import Any

import polars as pl

from ranktrace.read.log.hosts import Hosts
from ranktrace.read.log.lines import Chunk
from ranktrace.read.log.messages import parse_message
from ranktrace.read.log.prefixes import Prefix, parse_prefix, prefix_start
from ranktrace.tables.nccl import NCCL_DEBUG_EVIDENCE

_FIELDS = (
    *("comm", "op", "dtype", "count", "bytes", "nranks", "root", "algorithm", "protocol"),
    *("channels", "transport", "redop", "logged_bytes", "predicted_us"),
)
_SCHEMA = NCCL_DEBUG_EVIDENCE.schema
_SHAPE_SCHEMA = {name: _SCHEMA[name] for name in ("level", "kind", "torn", *_FIELDS)}
_PREFIX_SCHEMA = {name: _SCHEMA[name] for name in ("host", "pid", "tid", "device", "rank")}
_USE = ("host", "pid", "comm", "nranks")
# An address this many times rarer in one process than in another got there by a tear.
_RARER = 10


class NcclMessages:
    def __init__(self) -> None:
        self.hosts = Hosts()
        self.labelled: dict[tuple[str, int, int | None, int | None], None] = {}
        self._tearing = False
        self._uses: Counter[tuple[Any, ...]] = Counter()
        self._declared: set[tuple[Any, ...]] = set()

    def read(self, chunk: Chunk) -> tuple[pl.DataFrame, pl.DataFrame]:
        """The messages, and the other output that stood in front of some on their lines."""
        shapes = _parse_shapes(chunk.shapes)
        self._tearing |= shapes.select(
            (pl.col("torn") & (pl.col("kind") == "coll_info")).any() | chunk.shapes["cut"].any()
        ).item()
        prefixes = self._parse_prefixes(chunk.prefixes)
        messages = chunk.messages
        rows = messages.hstack(prefixes[messages["prefix_row"]]).hstack(
            shapes[messages["shape_row"]]
        )
        before = rows.select("line", text="before").drop_nulls()
        if not self.hosts.names:
            # Without one real prefix, this can be prose about NCCL's output.
            rows = rows.filter(
                pl.col("before").is_null() & ~pl.col("kind").is_in(["warn", "call", "other"])
            )
        if self._tearing:
            rows = self._mark_spliced(rows)
        whole_call = (pl.col("kind") == "coll_info") & ~pl.col("torn")
        rows = rows.with_columns(op_count=pl.when(whole_call).then("op_count"))
        return rows.drop("before", "prefix_row", "shape_row"), before

    def _parse_prefixes(self, distinct: pl.DataFrame) -> pl.DataFrame:
        texts = distinct["prefix"].to_list()
        prefixes = [parse_prefix(text) for text in texts]
        for prefix, lines in zip(prefixes, distinct["lines"], strict=True):
            self.hosts.learn(prefix, lines)
        rows = [self._locate(*each) for each in zip(texts, prefixes, strict=True)]
        return pl.DataFrame(rows, {**_PREFIX_SCHEMA, "before": pl.String}, orient="row")

    def _locate(self, text: str, prefix: Prefix) -> tuple[Any, ...]:
        host = self.hosts.resolve(prefix, tearing=self._tearing)
        labels = prefix.labels
        if host is None or prefix.pid is None or prefix.token is None:
            before = text[: prefix_start(text)] if prefix.before else None
            return None, None, None, None, None, before
        stuck = prefix.token.removesuffix(host) if prefix.token.endswith(host) else ""
        before = text[: prefix_start(text)] + stuck if prefix.before or stuck else None
        if before is not None:
            return host, prefix.pid, prefix.tid, prefix.device, None, before
        if labels.rank is not None or labels.task is not None:
            self.labelled[host, prefix.pid, labels.rank, labels.task] = None
        return host, prefix.pid, prefix.tid, prefix.device, labels.rank, None

    def _mark_spliced(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The start of one process's call and the end of another's can make a well-formed line.

        Its communicator gives it away: the process never made it, and hardly used it.
        """
        named = (
            rows.select("kind", *_USE).drop_nulls(["host", "comm"]).group_by("kind", *_USE).len()
        )
        for kind, *use, lines in named.iter_rows():
            if kind == "coll_info":
                self._uses[tuple(use)] += lines
            elif kind == "init":
                self._declared.add(tuple(use))
        most: Counter[str] = Counter()
        for (_, _, comm, _), lines in self._uses.items():
            most[comm] = max(most[comm], lines)
        spliced = [
            (*use, True)
            for use, lines in self._uses.items()
            if use not in self._declared and (lines == 1 or lines * _RARER < most[use[2]])
        ]
        schema = {name: _SCHEMA[name] for name in _USE} | {"spliced": pl.Boolean()}
        rows = rows.join(
            pl.DataFrame(spliced, schema, orient="row"),
            _USE,
            "left",
            nulls_equal=True,
            maintain_order="left",
        )
        torn = pl.col("spliced").fill_null(False) & (pl.col("kind") == "coll_info")
        return rows.with_columns(
            *(pl.when(~torn).then(name).alias(name) for name in _FIELDS), torn=pl.col("torn") | torn
        ).drop("spliced")


def _parse_shapes(distinct: pl.DataFrame) -> pl.DataFrame:
    rows = []
    for shape, cut in distinct.iter_rows():
        level, kind, torn, _, fields = parse_message(shape, cut)
        rows.append((level, kind, torn, *map(fields.get, _FIELDS)))
    return pl.DataFrame(rows, _SHAPE_SCHEMA, orient="row")
