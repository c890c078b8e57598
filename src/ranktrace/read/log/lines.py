"""Cutting a chunk of a log into NCCL's messages and other text, by columns and without state."""

from __future__ import annotations

import re
from dataclasses import dataclass

import polars as pl

from ranktrace.distinct import codes_of, number_distinct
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
_PLAIN_CALL = ": opCount 0 sendbuff (nil) recvbuff (nil) "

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
    texts = _lines(data)
    at = texts.str.find("NCCL ", literal=True)
    prefix, message = texts.str.head(at), texts.str.slice(at + len("NCCL "))
    whole = (
        message.str.contains(f"^{_LEVEL}")
        & ~message.str.contains("NCCL ", literal=True)
        # `find` counts bytes and `head` characters.
        & (prefix.str.len_bytes() == at)
    ).fill_null(False)
    lines = texts.to_frame("text").with_row_index("line")
    messages = pl.DataFrame({"line": lines["line"], "prefix": prefix, "message": message})
    messages = messages.with_columns(cut=False).filter(whole)
    others = lines.filter(~whole)
    marked = others["text"].str.contains(f"NCCL {_LEVEL}")
    shared = others.filter(marked)
    if shared.height:
        pieces = [
            (line, *piece)
            for line, text in shared.select("line", "text").iter_rows()
            for piece in _split_line(text)
        ]
        messages = pl.concat([messages, pl.DataFrame(pieces, _PIECES, orient="row")])
        messages = messages.sort("line", maintain_order=True)
    text = others.filter(~marked).select("line", pl.col("text").str.head(_MOST_CHARACTERS))
    return Chunk(*_factor(messages), text, lines.height)


def _lines(data: bytes) -> pl.Series:
    if b"\x1b" in data:
        data = _COLOUR.sub(b"", data)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in data:
        data = data.replace(b"\0", b"")
    if not data.isascii():
        data = data.decode("utf-8-sig", errors="replace").encode()
    # An added first line keeps polars from taking text that starts with `x^` for a zlib stream.
    if data[:1] in (b"", b"x"):
        return pl.read_lines(b"-\n" + data).to_series().slice(1).rechunk()
    return pl.read_lines(data).to_series().rechunk()


def _split_line(line: str) -> list[tuple[str, str, bool]]:
    prefix, *parts, last = _MARKER.split(line)
    pieces = []
    for part in parts:
        end = max(prefix_start(part), part.index(" ") + 1)
        pieces.append((prefix, part[:end], True))
        # The mark keeps a name with a torn message stuck to it from passing for a clean one.
        prefix = f"~{part[end:]}"
    return [*pieces, (prefix, last, False)]


def _factor(pieces: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    message, prefix = pieces["message"], pieces["prefix"]
    if (message.str.len_bytes() > _MOST_CHARACTERS).any():
        message = message.str.head(_MOST_CHARACTERS)
    if prefix.head(2 * _MANY_PREFIXES).n_unique() > _MANY_PREFIXES:
        prefix = prefix.str.replace_all(r"\.\d{3,9}Z?\b", "")
    evidence = message.str.slice(len("INFO "))
    if (traced := message.str.starts_with("TRACE ")).any():
        evidence = evidence.str.slice(1).zip_with(traced, evidence)
    start = evidence.str.find(": opCount ", literal=True) + len(": opCount ")
    digits = (evidence.str.find(" sendbuff ", literal=True).cast(pl.Int64) - start).clip(0)
    op_count = evidence.str.slice(start, digits).str.to_integer(base=16, strict=False)
    shape = message.str.replace(_VOLATILE, _PLAIN_CALL)
    prefix_row, first = number_distinct(codes_of(prefix))
    prefixes = pl.DataFrame({"prefix": prefix[first], "lines": prefix_row.unique_counts()})
    shape_row, shapes = distinct_shapes(pl.DataFrame({"shape": shape, "cut": pieces["cut"]}))
    columns = {"line": pieces["line"], "evidence": evidence, "op_count": op_count}
    return (
        pl.DataFrame(columns | {"prefix_row": prefix_row, "shape_row": shape_row}),
        prefixes,
        shapes,
    )


def distinct_shapes(rows: pl.DataFrame) -> tuple[pl.Series, pl.DataFrame]:
    """For each `shape` and `cut` its place among the distinct ones, and those."""
    places, first = number_distinct(codes_of(rows["shape"]) * 2 + rows["cut"].cast(pl.UInt32))
    return places, rows[first]
