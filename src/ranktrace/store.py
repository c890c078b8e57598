"""Tables on disk between stages: a folder of Parquet files named `<table>.<part>.parquet`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import polars as pl

from ranktrace.tables import TABLES

Frame = TypeVar("Frame", pl.DataFrame, pl.LazyFrame)

_ROWS_PER_PART = 250_000


def conform(table: str, frame: Frame, constants: Mapping[str, object] | None = None) -> Frame:
    """Give a frame the table's columns, order and types. Absent columns are constant or null."""
    schema = TABLES[table].schema
    present = set(frame.collect_schema())
    if unknown := present - set(schema):
        raise KeyError(f"table {table} has no column {sorted(unknown)}")
    fill = constants or {}
    return frame.with_columns(
        (pl.col(name) if name in present else pl.lit(fill.get(name))).cast(dtype).alias(name)
        for name, dtype in schema.items()
    ).select(list(schema))


def from_rows(table: str, rows: Iterable[Mapping[str, Any]]) -> pl.DataFrame:
    """A frame of the columns that the rows use."""
    listed = list(rows)
    used = {name for row in listed for name in row}
    schema = TABLES[table].schema
    return pl.DataFrame(listed, schema={name: schema[name] for name in used})


class TableWriter:
    """Appends to the tables of one folder, holding a bounded number of rows in memory.

    `constants` fill the columns of those names that a frame lacks. Writers that share a
    folder need different `part` names.
    """

    def __init__(self, folder: Path, part: str = "0", **constants: object) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.constants = constants
        self._part = part
        self._pending: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._pending_rows: dict[str, int] = defaultdict(int)
        self.written: list[Path] = []

    def write(self, table: str, frame: pl.DataFrame) -> None:
        if frame.height:
            self._pending[table].append(conform(table, frame, self.constants))
            self._pending_rows[table] += frame.height
            if self._pending_rows[table] >= _ROWS_PER_PART:
                self._flush(table)

    def write_rows(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self.write(table, from_rows(table, rows))

    def replace(self, table: str, frame: pl.DataFrame | pl.LazyFrame) -> None:
        """Stream a whole table to disk now, in place of what this or an earlier stage wrote."""
        self.flush()
        earlier = list(self.folder.glob(f"{table}.*.parquet"))
        conform(table, frame.lazy(), self.constants).sink_parquet(
            self._next_path(table), compression="lz4"
        )
        for part in earlier:
            part.unlink()

    def flush(self) -> None:
        for table in list(self._pending):
            self._flush(table)

    def _flush(self, table: str) -> None:
        del self._pending_rows[table]
        frame = pl.concat(self._pending.pop(table))
        frame.write_parquet(self._next_path(table), compression="lz4", statistics=False)

    def _next_path(self, table: str) -> Path:
        self.written.append(self.folder / f"{table}.{self._part}-{len(self.written):06d}.parquet")
        return self.written[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


class Tables:
    """One run's tables, as they are on first use. A table comes from the first folder with it."""

    def __init__(self, *folders: Path) -> None:
        self.folders = folders

    @cached_property
    def _parts(self) -> dict[str, list[Path]]:
        parts: dict[str, list[Path]] = {}
        for folder in reversed(self.folders):
            found = defaultdict(list)
            for name in sorted(os.listdir(folder)) if folder.is_dir() else ():  # noqa: PTH208
                if name.endswith(".parquet"):
                    found[name.partition(".")[0]].append(folder / name)
            parts.update(found)
        return parts

    def scan(self, table: str) -> pl.LazyFrame:
        """The table's rows in the order written; no rows if nothing wrote it."""
        schema = TABLES[table].schema
        if table not in self._parts:
            return pl.LazyFrame(schema=schema)
        return pl.scan_parquet(
            self._parts[table],
            glob=False,
            schema=schema,
            missing_columns="insert",
            extra_columns="ignore",
        )

    def get(self, table: str) -> pl.DataFrame:
        return self.scan(table).collect()

    def rows(self, table: str) -> int:
        if table not in self._parts:
            return 0
        return int(self.scan(table).select(pl.len()).collect().item())
