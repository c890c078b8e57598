"""A SQLite export, opened so that it is never written to and gives what it can when damaged."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

CHUNK_ROWS = 200_000
_WINDOW_ROWS = 25_000
_HEADER_BYTES = 100
_DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError)
_INTEGERS = msgspec.json.Decoder(list[int | None])
_TEXTS = msgspec.json.Decoder(list[str | None])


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
        except _DAMAGE:
            self.note("its list of tables is damaged")

    def close(self) -> None:
        self._connection.close()

    def rows(self, table: str, columns: Sequence[str], where: str = "1") -> Iterator[Any]:
        """Tuples up to the first damage. A missing table has none; a missing column is NULL."""
        if table in self.tables:
            try:
                yield from self._select(table, columns, where)
            except _DAMAGE:
                self.note(f"{table.removeprefix('CUPTI_ACTIVITY_KIND_')} is damaged")

    def texts(self, table: str, *columns: str) -> list[tuple[str, ...]]:
        """A small table, with every cell as text."""
        return [tuple(map(_text, row)) for row in self.rows(table, columns)]

    def frames(
        self, table: str, columns: Mapping[str, str], where: str = "1"
    ) -> Iterator[pl.DataFrame]:
        """`columns` maps our names to SQLite's. All are integers except `text`."""
        pieces: list[pl.DataFrame] = []
        held = 0
        for window in self._windows(table):
            pieces.append(self._frame(table, columns, f"{window} AND {where}"))
            held += pieces[-1].height
            if held >= CHUNK_ROWS:
                yield pl.concat(pieces, rechunk=True)
                pieces, held = [], 0
        if held:
            yield pl.concat(pieces, rechunk=True)

    def _windows(self, table: str) -> Iterator[str]:
        last = -(1 << 63)
        while ahead := list(self.rows(table, ["rowid"], f"rowid > {last} ORDER BY rowid LIMIT 1")):
            first = ahead[0][0]
            if first <= last:
                self.note(f"the rows of {table} are out of order")
                return
            last = first + min(_WINDOW_ROWS, CHUNK_ROWS) - 1
            yield f"rowid BETWEEN {first} AND {last}"

    def _frame(self, table: str, columns: Mapping[str, str], where: str) -> pl.DataFrame:
        theirs = list(columns.values())
        cells: list[list[Any]]
        try:
            # A column as one JSON array costs less than half of what Python's row tuples do.
            arrays = self._select(table, theirs, where, "json_group_array").fetchone()
            cells = [
                (_TEXTS if name == "text" else _INTEGERS).decode(array)
                for name, array in zip(columns, arrays, strict=True)
            ]
        except (*_DAMAGE, msgspec.DecodeError):
            rows = list(self.rows(table, theirs, where))
            cells = [[_mend(name, row[at]) for row in rows] for at, name in enumerate(columns)]
        return pl.DataFrame(
            [
                pl.Series(name, values, pl.String if name == "text" else pl.Int64)
                for name, values in zip(columns, cells, strict=True)
            ]
        )

    def _select(
        self, table: str, columns: Sequence[str], where: str, aggregate: str = ""
    ) -> sqlite3.Cursor:
        described = self._connection.execute(f"PRAGMA table_info({table})")
        present = {"rowid", *(_text(column[1]) for column in described)}
        selected = ", ".join(
            f"{aggregate}([{name}])" if name in present else f"{aggregate}(NULL)"
            for name in columns
        )
        return self._connection.execute(f"SELECT {selected} FROM {table} WHERE {where}")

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


def _mend(column: str, cell: object) -> str | int | None:
    """SQLite lets any cell hold any type, and any bytes as text."""
    if column == "text":
        return _text(cell) or None
    return cell if isinstance(cell, int) else None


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
