"""A SQLite export, opened so that it is never written to and gives what it can when damaged."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

CHUNK_ROWS = 200_000
# Python's row tuples are big: few of them are alive at a time.
_FETCHED_ROWS = 10_000
_HEADER_BYTES = 100


class Database:
    def __init__(self, path: Path) -> None:
        self.problems: list[str] = _shortfall(path)
        # `immutable` takes no lock and leaves no journal beside the user's file.
        self._connection = sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)
        self._connection.text_factory = bytes
        self.tables: set[str] = set()
        try:
            # Without this, SQLite refuses every page of a file that is shorter than it should be.
            self._connection.execute("PRAGMA writable_schema = ON")
            listed = self._connection.execute(
                "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
            )
            self.tables.update(_text(name) for (name,) in listed)
        except (sqlite3.DatabaseError, UnicodeDecodeError):
            self.note("its list of tables is damaged")

    def close(self) -> None:
        self._connection.close()

    def rows(self, table: str, columns: Sequence[str], where: str = "1") -> Iterator[Any]:
        """Tuples up to the first damage. A missing table has none; a missing column is NULL."""
        if table not in self.tables:
            return
        try:
            described = self._connection.execute(f"PRAGMA table_info({table})")
            present = {_text(column[1]) for column in described}
            selected = ", ".join(f"[{name}]" if name in present else "NULL" for name in columns)
            yield from self._connection.execute(f"SELECT {selected} FROM {table} WHERE {where}")
        except (sqlite3.DatabaseError, UnicodeDecodeError):
            self.note(f"{table.removeprefix('CUPTI_ACTIVITY_KIND_')} is damaged")

    def texts(self, table: str, *columns: str) -> list[tuple[str, ...]]:
        """A small table, with every cell as text."""
        return [tuple(map(_text, row)) for row in self.rows(table, columns)]

    def frames(
        self, table: str, columns: Mapping[str, str], where: str = "1"
    ) -> Iterator[pl.DataFrame]:
        """`columns` maps our names to SQLite's. All are integers except `text`."""
        rows = self.rows(table, list(columns.values()), where)
        pieces: list[pl.DataFrame] = []
        while fetched := list(islice(rows, min(_FETCHED_ROWS, CHUNK_ROWS))):
            pieces.append(pl.DataFrame(list(map(_series, columns, zip(*fetched, strict=True)))))
            if sum(piece.height for piece in pieces) >= CHUNK_ROWS:
                yield pl.concat(pieces, rechunk=True)
                pieces = []
        if pieces:
            yield pl.concat(pieces, rechunk=True)

    def strings(self, ids: pl.Series) -> pl.Series:
        """The texts that these ids stand for."""
        wanted = ",".join(map(str, ids.drop_nulls().unique()))
        found = self.rows("StringIds", ("id", "value"), f"id IN ({wanted})")
        texts = {number: _text(value) for number, value in found}
        if not texts:
            return pl.repeat(None, len(ids), dtype=pl.String, eager=True)
        return ids.replace_strict(texts, default=None, return_dtype=pl.String)

    def note(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)


def _series(name: str, cells: Sequence[Any]) -> pl.Series:
    if name == "text":
        return pl.Series(name, [_text(cell) or None for cell in cells], pl.String)
    try:
        return pl.Series(name, cells, pl.Int64)
    except TypeError:  # SQLite lets any cell hold any type.
        return pl.Series(name, [cell if type(cell) is int else None for cell in cells], pl.Int64)


def _text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell)


def _shortfall(path: Path) -> list[str]:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    page_bytes = int.from_bytes(header[16:18])
    stated = (65536 if page_bytes == 1 else page_bytes) * int.from_bytes(header[28:32])
    size = path.stat().st_size
    return [f"the file is cut short at {size:,} of {stated:,} bytes"] if size < stated else []
