"""The file format of ranktrace's own instruments: JSON Lines.

The first line is `{"ranktrace_records": 1, "defaults": {...}}`. Each later line is
`[table, row]`. A default fills the column of its name wherever a row leaves that column out.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FORMAT_KEY = "ranktrace_records"
FORMAT_VERSION = 1


class RecordFile:
    """Safe across threads. Each call reaches the file at once, so a killed process loses none."""

    def __init__(self, path: Path, **defaults: Any) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.path = path
        # Re-entrant: a garbage collection or a signal handler can record in the middle of a write.
        self._lock = threading.RLock()
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if os.fstat(self._descriptor).st_size == 0:
            self._append(json.dumps({FORMAT_KEY: FORMAT_VERSION, "defaults": defaults}) + "\n")

    def write(self, table: str, **row: Any) -> None:
        self.write_many(table, [row])

    def write_many(self, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
        self._append("".join(json.dumps([table, row], default=str) + "\n" for row in rows))

    def close(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
                self._descriptor = -1

    def _append(self, text: str) -> None:
        data = text.encode()
        with self._lock:
            while data and self._descriptor >= 0:
                data = data[os.write(self._descriptor, data) :]
