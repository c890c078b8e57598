"""The reports of `nsys stats` that we read, told apart by their whole header."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_HEADING = re.compile(r"(.*?)\s*(?:\(([^()]*)\))?", re.DOTALL)
_SUM_HEADINGS = {"time", "totaltime", "instances", "avg", "med", "min", "max", "stddev", "name"}
_UNITS = frozenset({"%", "ns", "us", "μs", "ms", "s", "sec", "nsec", "usec", "msec", "mb", "b"})


@dataclass(frozen=True)
class Report:
    """Columns map our names to nsys's headings. The first one is a number in every row."""

    name: str
    required: Mapping[str, str]
    optional: Mapping[str, str] = field(default_factory=dict)
    foreign: frozenset[str] = frozenset()  # headings of other reports that look like this one


GPU_TRACE = Report(
    "cuda_gpu_trace",
    {"start": "Start", "duration": "Duration", "device": "Device", "name": "Name"},
    {"stream": "Strm", "grid": "GrdX", "bytes": "Bytes"},
)
LAUNCH_TRACE = Report(
    "cuda_kern_exec_trace",
    {"start": "Kernel Start", "duration": "Kernel Dur", "name": "Kernel Name"},
    {"launch": "API Start", "pid": "PID", "launch_tid": "TID", "device": "DevId"},
)
PROJECTED_RANGES = Report(
    "nvtx_gpu_proj_trace",
    {"start": "Projected Start", "duration": "Projected Duration", "name": "Name"},
    {
        "host_start": "Orig Start",
        "host_duration": "Orig Duration",
        "pid": "PID",
        "tid": "TID",
        "range_id": "RangeId",
    },
)
HOST_RANGES = Report(
    "nvtx_pushpop_trace",
    {"start": "Start", "duration": "Duration", "name": "Name", "level": "Lvl"},
    {"pid": "PID", "tid": "TID", "range_id": "RangeId"},
)
KERNEL_SUMS = Report(
    "cuda_gpu_kern_sum",
    {"duration": "Total Time", "calls": "Instances", "name": "Name"},
    {"longest": "Max"},
    frozenset({"source", "style", "pid"}),
)
REPORTS = (GPU_TRACE, LAUNCH_TRACE, PROJECTED_RANGES, HOST_RANGES, KERNEL_SUMS)

TIME_COLUMNS = frozenset({"start", "duration", "launch", "host_start", "host_duration", "longest"})
TEXT_COLUMNS = frozenset({"name", "device"})


@dataclass(frozen=True)
class Header:
    report: Report
    headings: Sequence[str]
    places: Mapping[str, int]  # by our names

    def unit(self, column: str) -> str | None:
        return _parse(self.headings[self.places[column]])[1]

    @property
    def fraction_places(self) -> list[int]:
        """Columns that we do not use but whose decimals show how the file writes numbers."""
        fractions = ("time", "avg", "med", "stddev", "stcsmem", "bytes", "throughput")
        return [place for place, cell in enumerate(self.headings) if _parse(cell)[0] in fractions]


def match_header(cells: Sequence[str]) -> Header | None:
    places = _places(cells)
    for report in REPORTS:
        if not _lacking(report, places) and not report.foreign & places.keys():
            found = {
                column: places[key]
                for column, heading in {**report.required, **report.optional}.items()
                if (key := _parse(heading)[0]) in places
            }
            return Header(report, cells, found)
    return None


def describe_near_miss(cells: Sequence[str]) -> str | None:
    """For the header of one of our reports from which a column was removed."""
    places = _places(cells)
    marks = {
        "strm": GPU_TRACE,
        "apifunction": LAUNCH_TRACE,
        "origstart": PROJECTED_RANGES,
        "durnonchild": HOST_RANGES,
    }
    if places.keys() <= _SUM_HEADINGS and "stddev" in places:
        marks["instances"] = marks["name"] = KERNEL_SUMS
    for mark, report in marks.items():
        if mark in places and (lacking := _lacking(report, places)):
            return f"the {report.name} table has no column {' or '.join(lacking)}"
    return None


def is_any_header(cells: Sequence[str]) -> bool:
    """Whether these could be the headings of a report that we do not read."""
    return not any(cell.strip()[:1].isdigit() for cell in cells) and any(
        _parse(cell)[1] in _UNITS or _parse(cell)[0] == "totaltime" for cell in cells
    )


def _places(cells: Sequence[str]) -> dict[str, int]:
    return {_parse(cell)[0]: place for place, cell in reversed(list(enumerate(cells)))}


def _lacking(report: Report, places: Mapping[str, int]) -> list[str]:
    return [heading for heading in report.required.values() if _parse(heading)[0] not in places]


def _parse(heading: str) -> tuple[str, str | None]:
    """`Total Time (ns)` is `totaltime` in `ns`."""
    found = _HEADING.fullmatch(unicodedata.normalize("NFKC", heading.strip()[:80]).casefold())
    assert found
    return re.sub(r"[\s_]", "", found[1]), found[2] and found[2].strip()
