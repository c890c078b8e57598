"""A record file that also remembers what the terminal is to show."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranktrace.worker.records import RecordFile


@dataclass(frozen=True)
class CallTotal:
    name: str
    calls: int = 0
    total_ns: int = 0
    size_bytes: int | None = None


class Tally(RecordFile):
    def __init__(self, path: Path, **defaults: Any) -> None:
        super().__init__(path, **defaults)
        self.reports: list[dict[str, Any]] = []
        self._guard = threading.Lock()
        self._calls: dict[str, CallTotal] = {}
        self._gpus: dict[tuple[int, int | None], Mapping[str, Any]] = {}

    def write_many(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        rows = list(rows)
        super().write_many(table, rows)
        with self._guard:
            for row in rows:
                if table == "spans":
                    self._count(row)
                elif table == "gpu_samples":
                    self._gpus[row["device"], row["rank"]] = row
                elif table == "instruments":
                    self.reports.append(dict(row))

    def calls(self) -> list[CallTotal]:
        """Over all workers, those that took the most time first."""
        with self._guard:
            return sorted(self._calls.values(), key=lambda total: -total.total_ns)

    def latest_gpu_samples(self) -> list[Mapping[str, Any]]:
        with self._guard:
            return sorted(self._gpus.values(), key=lambda row: row["device"])

    def _count(self, span: Mapping[str, Any]) -> None:
        name, size = span["name"], span.get("bytes")
        old = self._calls.get(name) or CallTotal(name)
        self._calls[name] = CallTotal(
            name,
            old.calls + 1,
            old.total_ns + (span["duration_ns"] or 0),
            old.size_bytes if size is None else (old.size_bytes or 0) + size,
        )
