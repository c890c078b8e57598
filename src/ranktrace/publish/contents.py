"""The text inside a public file, unpacked and unescaped, in bounded pieces."""

from __future__ import annotations

import base64
import binascii
import gzip
import html
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import polars as pl

_SAMPLE_ROWS = 5000
_CHUNK_CHARACTERS = 1 << 20
_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_EMBEDDED = re.compile(r"data:[\w/+.-]*(?:;[\w=-]+)*;base64,([A-Za-z0-9+/=]+)")
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|([nrt])|([!-/:-@\[-`{-~]))")


@dataclass(frozen=True)
class Texts:
    values: pl.LazyFrame  # in a column called `text`
    place: Callable[[str, str], str]  # where a value, and a match within it, stand in the file
    column: str | None = None  # for the cells of a table


def texts_of(path: Path) -> Iterator[Texts]:
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == _PARQUET:
        metadata = pl.read_parquet_metadata(path)
        metadata.pop("ARROW:schema", None)
        yield whole("metadata", [text for pair in metadata.items() for text in pair])
        yield from _cells(pl.scan_parquet(path, glob=False))
    elif path.suffix == ".csv" and magic and not magic.startswith(_GZIP):
        yield from _cells(pl.read_csv(path, infer_schema=False, glob=False).lazy())
    else:
        with gzip.open(path) if magic.startswith(_GZIP) else path.open("rb") as stream:
            yield from _lines(io.TextIOWrapper(stream, encoding="utf-8", errors="replace"))


def whole(place: str, values: list[str]) -> Texts:
    return Texts(pl.LazyFrame({"text": values}, schema={"text": pl.String}), lambda *_: place)


def _cells(table: pl.LazyFrame) -> Iterator[Texts]:
    schema = table.collect_schema()
    yield whole("the header", list(schema))
    textual = {
        name: pl.nth(at).cast(pl.String)
        for at, (name, kind) in enumerate(schema.items())
        if not (kind.is_numeric() or kind == pl.Boolean)
    }
    sample = table.head(_SAMPLE_ROWS).select(textual.values()).collect()
    for name, column in textual.items():
        cells = table.select(text=column)
        # Finding the distinct values of a column that has many costs more than it saves.
        repeats = sample[name].n_unique() * 10 < sample.height
        yield Texts(cells.unique() if repeats else cells, partial(_row_of, cells, name), name)


def _row_of(cells: pl.LazyFrame, column: str, value: str, _: str) -> str:
    rows = cells.with_row_index(offset=1).filter(pl.col("text") == value).head(1).collect()
    return f"row {rows['index'].item()}, column {column}"


def _lines(stream: io.TextIOBase) -> Iterator[Texts]:
    line = 1
    carried = ""
    while chunk := stream.read(_CHUNK_CHARACTERS):
        # Up to the end of the line, so that no escape or embedded file is cut in two.
        chunk += stream.readline(8 * _CHUNK_CHARACTERS)
        text = _unescaped(carried + chunk)

        def place(value: str, match: str, line: int = line) -> str:
            return f"line {line + value.count(chr(10), 0, max(0, value.find(match)))}"

        yield Texts(pl.LazyFrame({"text": [text]}), place)
        line += chunk.count("\n")
        carried = "" if chunk.endswith("\n") else chunk[-1000:].rpartition("\n")[2]


def _unescaped(text: str) -> str:
    if "\0" in text:
        # In a picture, only runs of printable characters are text.
        return " ".join(re.findall(r"[ -~]{10,}", text))
    if ";base64," in text:
        text = _EMBEDDED.sub(_decode_embedded, text)
    if "\\" in text:
        text = _ESCAPE.sub(_decode_escape, text)
    if "&" in text:
        text = html.unescape(text)
    return unquote(text) if "%" in text else text


def _decode_escape(match: re.Match[str]) -> str:
    if code := match[1] or match[2]:
        character = chr(int(code, 16))
        return character if character.isprintable() else " "
    return match[4] or " "


def _decode_embedded(match: re.Match[str]) -> str:
    try:
        content = base64.b64decode(match[1])
    except binascii.Error:
        return match[0]
    if content.startswith(_GZIP):
        content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(256 * _CHUNK_CHARACTERS)
    return _unescaped(content.decode(errors="replace")).replace("\n", " ")
