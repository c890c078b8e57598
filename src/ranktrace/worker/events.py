"""The events that a `Profiler` returns, and the formats that it writes them in."""

from __future__ import annotations

import csv
import io
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# The analysis reads these categories as its own instruments' findings.
_RESERVED_CATEGORIES = ("collective", "gc", "stage")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_MAX_METADATA_DEPTH = 8
_NAMES_IN_TEXT = 20


class Event(NamedTuple):
    """What was not measured is None."""

    id: int
    name: str
    type: str
    device: int | str | None
    thread: int  # the operating system's id of the thread that began it
    start_ns: int  # Unix time
    duration_ns: int  # on the host
    device_duration_ns: int | None
    rss_peak_bytes: int | None
    vram_peak_bytes: int | None
    metadata: dict[str, Any]


def summarize(events: Sequence[Event], *, dropped: int, overhead_ns: int) -> dict[str, Any]:
    totals: dict[str, int] = defaultdict(int)
    for event in events:
        totals[event.type] += _elapsed_ns(event)
    counts = Counter(event.type for event in events)
    return {
        "events": len(events),
        "dropped": dropped,
        "by_type": {
            name: {"count": counts[name], "total_ns": totals[name]} for name in sorted(counts)
        },
        "kernel_mean_ns": totals["kernel"] / counts["kernel"] if counts["kernel"] else None,
        "rss_peak_bytes": _peak([event.rss_peak_bytes for event in events]),
        "vram_peak_bytes": _peak([event.vram_peak_bytes for event in events]),
        "overhead_ns": overhead_ns,
    }


def as_text(events: Sequence[Event], stats: Mapping[str, Any]) -> str:
    by_name: dict[str, list[int]] = defaultdict(list)
    for event in events:
        by_name[" ".join(event.name.split())].append(_elapsed_ns(event))
    longest = sorted(by_name.items(), key=lambda item: -sum(item[1]))[:_NAMES_IN_TEXT]
    types = [(name, row["count"], row["total_ns"]) for name, row in stats["by_type"].items()]
    lines = [
        f"{stats['events']} events, {stats['dropped']} dropped, "
        f"{stats['overhead_ns'] / 1e6:.3f} ms of overhead"
    ]
    for label, key in (("RSS", "rss_peak_bytes"), ("VRAM", "vram_peak_bytes")):
        if stats[key] is not None:
            lines.append(f"peak {label}: {stats[key] / 1e9:.3f} GB")
    lines += _text_table("type", types)
    lines += _text_table("name", [(name, len(times), sum(times)) for name, times in longest])
    if len(by_name) > len(longest):
        lines.append(f"and {len(by_name) - len(longest)} more names")
    return "\n".join(lines) + "\n"


def as_json(events: Sequence[Event], stats: Mapping[str, Any]) -> str:
    rows = [{**event._asdict(), "metadata": _plain(event.metadata)} for event in events]
    return json.dumps({"stats": stats, "events": rows})


def as_csv(events: Sequence[Event]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Event._fields)
    for *cells, metadata in events:
        writer.writerow([*map(_spreadsheet_safe, cells), json.dumps(_plain(metadata))])
    return text.getvalue()


def as_chrome_trace(events: Sequence[Event]) -> str:
    # Viewers read times as doubles, which cannot hold Unix time to the nanosecond.
    base_ns = min((event.start_ns for event in events), default=0)
    trace = [
        {
            "name": event.name,
            "cat": event.type,
            "pid": os.getpid(),
            "tid": event.thread,
            "ts": (event.start_ns - base_ns) / 1000,
            "args": _details(event),
            **(
                {"ph": "i", "s": "t"}
                if event.type == "marker" and not event.duration_ns
                else {"ph": "X", "dur": event.duration_ns / 1000}
            ),
        }
        for event in events
    ]
    return json.dumps(
        {"traceEvents": trace, "displayTimeUnit": "ms", "baseTimeNanoseconds": base_ns}
    )


def as_span(event: Event) -> dict[str, Any]:
    details = _details(event)
    return {
        "source": "profiler",
        "name": event.name,
        "category": f"custom_{event.type}" if event.type in _RESERVED_CATEGORIES else event.type,
        "start_ns": event.start_ns,
        "duration_ns": event.duration_ns,
        "tid": event.thread,
        "detail": json.dumps(details) if details else None,
    }


def _elapsed_ns(event: Event) -> int:
    return event.duration_ns if event.device_duration_ns is None else event.device_duration_ns


def _peak(sizes: list[int | None]) -> int | None:
    return max((size for size in sizes if size is not None), default=None)


def _text_table(heading: str, rows: list[tuple[str, int, int]]) -> list[str]:
    width = max(len(name) for name in (heading, *(row[0] for row in rows)))
    lines = ["", f"{heading:<{width}} {'count':>9} {'total ms':>12} {'mean ms':>12}"]
    for name, count, total in rows:
        lines.append(
            f"{name:<{width}} {count:>9} {total / 1e6:>12.3f} {total / count / 1e6:>12.3f}"
        )
    return lines


def _details(event: Event) -> dict[str, Any]:
    names = ("device", "device_duration_ns", "rss_peak_bytes", "vram_peak_bytes")
    measured = {name: getattr(event, name) for name in names if getattr(event, name) is not None}
    return {**_plain(event.metadata), **measured}


def _spreadsheet_safe(cell: object) -> object:
    is_formula = isinstance(cell, str) and (
        cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith(_FORMULA_STARTS)
    )
    return f"'{cell}" if is_formula else cell


def _plain(value: Any, depth: int = 0) -> Any:
    """Anything that strict JSON cannot hold becomes its text."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if depth < _MAX_METADATA_DEPTH and isinstance(value, Mapping):
        return {str(key): _plain(item, depth + 1) for key, item in value.items()}
    if depth < _MAX_METADATA_DEPTH and isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value]
    return str(value)
