"""Holding a trace's rows until its end, where the rank and the origin of time can come."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import polars as pl

ROWS_IN_MEMORY = 200_000


class Spool:
    """Frames of one schema. All but the latest rows are in files named after `stem`."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._files: list[Path] = []
        self._held: list[pl.DataFrame] = []

    def __bool__(self) -> bool:
        return bool(self._files or self._held)

    def add(self, frame: pl.DataFrame) -> None:
        if frame.height:
            self._held.append(frame)
        if sum(held.height for held in self._held) >= ROWS_IN_MEMORY:
            self._files.append(self._stem.with_suffix(f".{len(self._files)}"))
            pl.concat(self._held).write_parquet(self._files[-1], compression="lz4")
            self._held = []

    def scan(self) -> pl.LazyFrame:
        spilled = [pl.scan_parquet(self._files, glob=False)] if self._files else []
        return pl.concat([*spilled, *(held.lazy() for held in self._held)])

    def frames(self) -> Iterator[pl.DataFrame]:
        for file in self._files:
            yield pl.read_parquet(file, glob=False)
        if self._held:
            yield pl.concat(self._held, rechunk=True)
