"""Rows parked in scratch files, so that memory does not grow with the size of a capture."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import polars as pl


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = count()

    def park(self, frame: pl.DataFrame) -> Path:
        path = self._folder / f"{next(self._numbers)}.arrow"
        frame.write_ipc(path, compression="lz4")
        return path


@contextmanager
def scratch_in(folder: Path) -> Iterator[Scratch]:
    with tempfile.TemporaryDirectory(dir=folder) as name:
        yield Scratch(Path(name))


def fetch(path: Path) -> pl.DataFrame:
    with path.open("rb") as file:
        return pl.read_ipc(file)


class Spill:
    """Frames of one schema, in the order added."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._paths: list[Path] = []
        self.rows = 0

    def add(self, frame: pl.DataFrame) -> None:
        if frame.height:
            self._paths.append(self._scratch.park(frame))
            self.rows += frame.height

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return map(fetch, self._paths)

    def scan(self) -> pl.LazyFrame:
        """Only for a spill that has rows."""
        return pl.scan_ipc(self._paths, glob=False)
