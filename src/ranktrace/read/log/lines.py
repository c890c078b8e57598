"""Cutting a chunk of a log into NCCL's messages and other text, by columns and without state."""

from __future__ import annotations

import re
from dataclasses import dataclass

import polars as pl

from ranktrace.read.log.prefixes import prefix_start

_LEVEL = "(?:INFO|WARN|TRACE|CALL) "
_MARKER = re.compile(f"NCCL (?={_LEVEL})")
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,40}[A-Za-z]")
# NCCL's own limit is lower: what is longer holds other output.
_MOST_CHARACTERS = 8192
# More prefixes than threads can explain: each has its own timestamp.
_MANY_PREFIXES = 2000

_POINTER = r"(?:0x[0-9a-f]+|\(nil\))"
# What differs between the lines of calls that are otherwise alike, and so would defeat parsing
# each distinct message once.
_VOLATILE = rf": opCount [0-9a-f]{{1,15}} sendbuff {_POINTER} recvbuff {_POINTER} "
PLAIN_CALL = ": opCount 0 sendbuff (nil) recvbuff (nil) "

_PIECES = {"line": pl.UInt32, "prefix": pl.String, "message": pl.String, "cut": pl.Boolean}


@dataclass(frozen=True)
class Chunk:
    """`messages` has each one's `line`, `evidence`, `op_count` and a row in the next two."""

    messages: pl.DataFrame
    prefixes: pl.DataFrame  # prefix, lines
    shapes: pl.DataFrame  # shape (the level and the text), cut
    text: pl.DataFrame  # line, text
    lines: int


def split_chunk(data: bytes) -> Chunk:
    lines = _lines(data).to_frame("text").with_row_index("line")
    parts = pl.col("text").str.splitn("NCCL ", 2).struct.rename_fields(["prefix", "message"])
    lines = lines.with_columns(
        parts.struct.unnest(), markers=pl.col("text").str.count_matches(f"NCCL {_LEVEL}")
    ).with_columns(
        whole=(pl.col("markers") == 1) & pl.col("message").str.contains(f"^{_LEVEL}"), cut=False
    )
    messages = lines.select(*_PIECES, "whole").filter("whole").drop("whole")
    shared = lines.filter(~pl.col("whole") & (pl.col("markers") > 0))
    if shared.height:
        pieces = [
            (line, *piece)
            for line, text in shared.select("line", "text").iter_rows()
            for piece in _split_line(text)
        ]
        messages = pl.concat([messages, pl.DataFrame(pieces, _PIECES, orient="row")])
        messages = messages.sort("line", maintain_order=True)
    text = lines.filter(pl.col("markers") == 0).select(
        "line", pl.col("text").str.head(_MOST_CHARACTERS)
    )
    return Chunk(*_factor(messages), text, lines.height)


def _lines(data: bytes) -> pl.Series:
    if b"\x1b" in data:
        data = _COLOUR.sub(b"", data)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in data:
        data = data.replace(b"\0", b"")
    text = data.decode(errors="replace").removeprefix("\ufeff").removesuffix("\n")
    return pl.Series([text]).str.split("\n").explode()


def _split_line(line: str) -> list[tuple[str, str, bool]]:
    prefix, *parts, last = _MARKER.split(line)
    pieces = []
    for part in parts:
        end = max(prefix_start(part), part.index(" ") + 1)
        pieces.append((prefix, part[:end], True))
        # The mark keeps a name with a torn message stuck to it from passing for a clean one.
        prefix = f"~{part[end:]}"
    return [*pieces, (prefix, last, False)]


def _factor(messages: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    message = pl.col("message")
    if (messages["message"].str.len_bytes() > _MOST_CHARACTERS).any():
        messages = messages.with_columns(message.str.head(_MOST_CHARACTERS))
    if messages["prefix"].head(2 * _MANY_PREFIXES).n_unique() > _MANY_PREFIXES:
        messages = messages.with_columns(pl.col("prefix").str.replace_all(r"\.\d{3,9}Z?\b", ""))
    words = message.str.splitn(" ", 5).struct
    messages = messages.with_columns(
        shape=message.str.replace(_VOLATILE, PLAIN_CALL),
        evidence=message.str.splitn(" ", 2).struct[1],
        op_count=words[3].str.to_integer(base=16, strict=False),
    )
    prefixes = messages.group_by("prefix", maintain_order=True).len("lines")
    shapes = messages.select("shape", "cut").unique(maintain_order=True)
    messages = (
        messages.select("line", "evidence", "op_count", "prefix", "shape", "cut")
        .join(
            prefixes.select("prefix").with_row_index("prefix_row"), "prefix", maintain_order="left"
        )
        .join(shapes.with_row_index("shape_row"), ["shape", "cut"], maintain_order="left")
        .drop("prefix", "shape", "cut")
    )
    return messages, prefixes, shapes
