"""What ranktrace's own instruments wrote. `ranktrace.worker.records` defines the format."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import msgspec

from ranktrace.errors import UnreadableError
from ranktrace.read.source import Outcome, Source
from ranktrace.store import TableWriter
from ranktrace.tables import TABLES
from ranktrace.worker.records import FORMAT_KEY, FORMAT_VERSION

KIND = "ranktrace_records"

_CHUNK_BYTES = 4 << 20
_decode_line = msgspec.json.Decoder(tuple[str, dict[str, Any]]).decode


def recognizes(source: Source) -> bool:
    return source.head.startswith(f'{{"{FORMAT_KEY}"'.encode())


def read(source: Source, out: TableWriter) -> Outcome:
    defaults: dict[str, Any] | None = None
    unreadable = 0
    for chunk in source.line_chunks(_CHUNK_BYTES):
        lines = chunk.splitlines()
        if defaults is None:
            defaults = _defaults(lines.pop(0))
        rows = defaultdict(list)
        for line in lines:
            try:
                table, row = _decode_line(line)
            except msgspec.DecodeError:
                unreadable += 1
                continue
            if table in TABLES and row.keys() <= TABLES[table].columns.keys():
                rows[table].append(row)
            else:
                unreadable += 1
        for table, found in rows.items():
            own = {name: defaults[name] for name in defaults.keys() & TABLES[table].columns.keys()}
            out.write_rows(table, (own | row for row in found))
    if unreadable:
        return Outcome(KIND, "partial", f"{unreadable} unreadable line(s)")
    return Outcome(KIND)


def _defaults(header_line: bytes) -> dict[str, Any]:
    try:
        header = msgspec.json.decode(header_line)
    except msgspec.DecodeError:
        raise UnreadableError("its first line is cut short") from None
    if header[FORMAT_KEY] > FORMAT_VERSION:
        raise UnreadableError("written by a newer ranktrace: upgrade to read it")
    return dict(header["defaults"])
