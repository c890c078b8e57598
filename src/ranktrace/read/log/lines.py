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
_PLAIN_CALL = ": opCount 0 sendbuff (nil) recvbuff (nil) "

_PIECES = {"line": pl.UInt32, "prefix": pl.String, "message": pl.String, "cut": pl.Boolean}


@dataclass(frozen=True)
class Chunk:
    """`messages` has each one's `line`, `evidence`, `op_count` and a row in the next two."""

    messages: pl.DataFrame
    prefixes: pl.DataFrame  # prefix, lines
    shapes: pl.DataFrame  # shape (the level and the text), cut, lines
    text: pl.DataFrame  # line, text
    lines: int


def split_chunk(data: bytes) -> Chunk:
    texts = _lines(data)
    parts = texts.str.splitn("NCCL ", 2).struct.rename_fields(["prefix", "message"]).struct.unnest()
    markers = texts.str.count_matches(f"NCCL {_LEVEL}")
    whole = (markers == 1) & parts["message"].str.contains(f"^{_LEVEL}")
    lines = texts.to_frame("text").with_row_index("line")
    messages = lines.select("line").hstack(parts).with_columns(cut=False).filter(whole)
    shared = lines.filter(~whole & (markers > 0))
    if shared.height:
        pieces = [
            (line, *piece)
            for line, text in shared.select("line", "text").iter_rows()
            for piece in _split_line(text)
        ]
        messages = pl.concat([messages, pl.DataFrame(pieces, _PIECES, orient="row")])
        messages = messages.sort("line", maintain_order=True)
    text = lines.filter(markers == 0).select("line", pl.col("text").str.head(_MOST_CHARACTERS))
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
    # The first line keeps polars from taking text that starts with `x^` for a zlib stream.
    return pl.read_lines(b"-\n" + data).to_series().slice(1).rechunk()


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
    op_count = evidence.str.splitn(" ", 4).struct[2].str.to_integer(base=16, strict=False)
    shape = message.str.replace(_VOLATILE, _PLAIN_CALL)
    prefix_row, prefixes = number_distinct(prefix.to_frame("prefix"))
    shape_row, shapes = number_distinct(pl.DataFrame({"shape": shape, "cut": pieces["cut"]}))
    columns = {"line": pieces["line"], "evidence": evidence, "op_count": op_count}
    return (
        pl.DataFrame(columns | {"prefix_row": prefix_row, "shape_row": shape_row}),
        prefixes,
        shapes,
    )


def number_distinct(rows: pl.DataFrame) -> tuple[pl.Series, pl.DataFrame]:
    """For each row its place among the distinct rows, and those with how many `lines` each has.

    Among the lines of one chunk, two 64-bit hashes collide less than once in a billion chunks.
    """
    hashes = rows.hash_rows()
    first = hashes.arg_unique()
    places = hashes.replace_strict(hashes[first], pl.int_range(len(first), eager=True))
    return places.cast(pl.UInt32), rows[first].with_columns(lines=hashes.unique_counts())
