"""timeline.json.gz: all runs, ranks and sources on one clock, in the trace event format."""

from __future__ import annotations

import gzip
import json
from pathlib import Path

import polars as pl

from ranktrace.publish.timeline import events
from ranktrace.publish.timeline.gather import Scan, gather_rows
from ranktrace.publish.timeline.layout import lay_out

_NOTES = (
    "ts is microseconds since origin_unix_ns, on the clock of each run's reference host. "
    "A process marked 'capture clock' comes from input that does not say when it began: "
    "it is drawn from the start of its run and cannot be compared with other processes."
)


def write_timeline(scan: Scan, path: Path) -> None:
    """`scan` gives the sanitized table of all runs, with `run` and `debug_config`."""
    gathered = gather_rows(scan)
    layout = lay_out(gathered, scan("clocks").collect(), scan("processes").collect())
    metadata = {
        "generator": "ranktrace",
        # A string: readers that hold numbers as doubles would round it.
        "origin_unix_ns": None if layout.origin_ns is None else str(layout.origin_ns),
        "notes": _NOTES,
        "left_out": gathered.left_out,
    }
    lines = pl.concat(
        [
            events.names(layout),
            events.omissions(gathered.left_out),
            events.slices(layout.slices),
            events.flows(layout.slices),
            events.counters(layout.counters),
        ]
    )
    head = f'{{"metadata":{json.dumps(metadata)},\n"displayTimeUnit":"ns",\n"traceEvents":[\n'
    body: str = lines.str.join(",\n").item()
    with path.open("wb") as file, gzip.GzipFile("", "wb", 3, file, mtime=0) as packed:
        packed.write(f"{head}{body}\n]}}\n".encode())
