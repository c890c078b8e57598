"""Record files beside a rank's main one."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .records import RecordFile
from .session import SPEC_VARIABLE

_script_files: dict[tuple[str, int], RecordFile] = {}


def script_records() -> RecordFile | None:
    """Where a script's own profilers write in a campaign, and None outside one."""
    spec = os.environ.get(SPEC_VARIABLE)
    if not spec:
        return None
    key = (spec, os.getpid())
    if key not in _script_files:
        try:
            folder = Path(json.loads(Path(spec).read_text(encoding="utf-8"))["folder"])
            _script_files[key] = _side_file(folder, f"script_{os.getpid()}")
        except (OSError, ValueError, KeyError):
            return None  # The script's profiler still works without its campaign.
    return _script_files[key]


class ProvisionalRecords:
    """Rows that are still changing. Each version replaces the last, so a kill leaves just one."""

    def __init__(self, folder: Path, name: str) -> None:
        self._file = _side_file(folder, name)
        self._header_bytes = self._file.path.stat().st_size

    def replace(self, tables: Mapping[str, Iterable[Mapping[str, Any]]]) -> None:
        os.truncate(self._file.path, self._header_bytes)
        for table, rows in tables.items():
            self._file.write_many(table, rows)

    def remove(self) -> None:
        self._file.close()
        self._file.path.unlink(missing_ok=True)


def _side_file(folder: Path, name: str) -> RecordFile:
    rank = int(os.environ.get("RANK", "0"))
    path = folder / "records" / f"rank_{rank}.{name}.jsonl"
    return RecordFile(path, rank=rank, host=socket.gethostname(), pid=os.getpid(), clock="unix")
