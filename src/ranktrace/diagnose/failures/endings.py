"""How each rank ended, and whether by its own fault."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from ranktrace.diagnose.failures.watchdog import Watchdog
from ranktrace.findings import Evidence
from ranktrace.store import Tables

_SHOWN = ("rank", "how", "exit_code", "signal", "exception", "source")
_COMMUNICATION = re.compile(r"gloo|nccl|Dist\w*Error|ProcessGroup|TCPStore|c10d|barrier", re.I)
_PYTHON_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?:: |$)")
_TIMED_OUT = re.compile(r"timed? ?out|(?:to pass|reached) monitoredBarrier", re.I)
_PEER_LOST = re.compile(
    r"(?:closed|reset) by (?:remote )?peer|broken pipe|(?:read|write|writev) error|pair closure"
    r"|connection (?:refused|was likely closed|closed)|socket closed|failed to recv"
    r"|remote process exit|ncclRemoteError|communicator was aborted"
    r"|connect to \S+ failed|connection abort|socket (?:recv|send) failed|Got completion",
    re.I,
)
_DISAGREED = re.compile(
    r"op\.preamble\.length|Detected mismatch between collectives|CollectiveFingerPrint"
    r"|DDP expects same model|appears not to match (?:sizes|strides)"
)
_GPU_FAULT = re.compile(r"(?:CUDA|HIP) error|ECC error|out of memory")
# What a rank sees when another's GPU fails, and also when its own link does.
_PEER_GPU = re.compile(r"Invalid access of peer GPU memory")
# A signal sent to a rank's process group reaches its data loaders too.
_INTERRUPTED = re.compile(
    r"^KeyboardInterrupt|DataLoader worker .{0,30} by signal: (?:Terminated|Interrupt|Hangup)"
)
_ASKED_TO_END = ("SIGTERM", "SIGINT", "SIGHUP")
_ENDED_BY_LAUNCHER = ("hang", "timeout", "stopped")
# Exits are noticed by polling, and a dead rank's peers can raise first.
_SAME_MOMENT_NS = 3 * 10**9


class Fate(Enum):
    FINISHED = auto()
    FAILED = auto()  # by its own fault, or killed from outside the job
    DISAGREED = auto()  # noticed that the ranks' calls differ; it need not be the one at fault
    TIMED_OUT = auto()
    LOST_PEER = auto()
    ENDED = auto()  # by torchrun or the launcher


@dataclass(frozen=True)
class Ending:
    rank: int
    fate: Fate
    time_ns: int | None
    row: dict[str, Any]
    place: int  # torchrun's root cause is listed first, then exceptions as they were printed

    @property
    def raised(self) -> bool:
        """Whether the program itself raised, and not for having been stuck."""
        text = self.row["exception"] or ""
        stuck = _COMMUNICATION.search(text) or _TIMED_OUT.search(text)
        return bool(_PYTHON_EXCEPTION.match(text)) and not stuck

    @property
    def evidence(self) -> Evidence:
        return Evidence("exits", {name: self.row[name] for name in _SHOWN})


def read_endings(
    tables: Tables, status: str | None, watchdog: Watchdog, warned: Collection[int]
) -> dict[int, Ending]:
    """`warned` are ranks that lived to dump for a stall, a signal or another rank's failure."""
    rows = defaultdict(list)
    for row in tables.get("exits").drop_nulls("rank").with_row_index("place").iter_rows(named=True):
        rows[row["rank"]].append(row)
    endings = {rank: _ending(found) for rank, found in sorted(rows.items())}
    troubled = [e for e in endings.values() if e.fate not in (Fate.FINISHED, Fate.ENDED)]
    causes = [e for e in troubled if e.fate is not Fate.LOST_PEER and not _wordless(e)]
    first_ns = min((e.time_ns for e in troubled if e.time_ns), default=None)
    gpu_errors = [e.row["exception"] for e in causes if _GPU_FAULT.search(e.row["exception"] or "")]
    own_gpu_failed = not all(map(_PEER_GPU.search, gpu_errors))
    waited = {call.rank for call in watchdog.calls}
    for rank, ending in endings.items():
        if ending.fate is not Fate.FAILED:
            continue
        if text := ending.row["exception"]:
            # After a timeout the program can run on with an unfinished result, and trip over it.
            if rank in waited and not _GPU_FAULT.search(text):
                endings[rank] = replace(ending, fate=Fate.TIMED_OUT)
            elif own_gpu_failed and _PEER_GPU.search(text):
                endings[rank] = replace(ending, fate=Fate.LOST_PEER)
        elif _wordless(ending):
            if first_ns and ending.time_ns:
                late = ending.time_ns > first_ns + _SAME_MOMENT_NS
            else:
                late = bool(causes) or watchdog.fired
            if late or status in _ENDED_BY_LAUNCHER or (rank in warned and causes):
                endings[rank] = replace(ending, fate=Fate.ENDED)
        elif watchdog.fired and (_signal(ending) == "SIGABRT" or rank in waited):
            # That is how the watchdog takes a process down.
            endings[rank] = replace(ending, fate=Fate.TIMED_OUT)
        elif status in _ENDED_BY_LAUNCHER and (rank in warned or status == "stopped"):
            endings[rank] = replace(ending, fate=Fate.ENDED)
    return _with_outside_sigterm(endings, status)


def _wordless(ending: Ending) -> bool:
    """Killed, or gone without a report: by itself, or after it ignored torchrun's SIGTERM."""
    return _signal(ending) == "SIGKILL" or ending.row["how"] is None


def _signal(ending: Ending) -> str | None:
    return ending.row["signal"] if ending.row["how"] == "signal" else None


def _ending(rows: list[dict[str, Any]]) -> Ending:
    """An exception says more than the exit status that followed it."""
    row = max(
        rows,
        key=lambda row: (
            bool(row["exception"] and _DISAGREED.search(row["exception"])),
            bool(row["exception"]),
            row["how"] not in ("finished", "stopped", None),
            row["how"] is not None,
            row["source"] == "worker",
        ),
    )
    time_ns = min((other["time_ns"] for other in rows if other["time_ns"]), default=None)
    return Ending(row["rank"], _fate(row), time_ns, row, rows[0]["place"])


def _fate(row: dict[str, Any]) -> Fate:
    text = row["exception"] or ""
    if _DISAGREED.search(text):
        return Fate.DISAGREED
    if _COMMUNICATION.search(text):
        if _PEER_LOST.search(text):
            return Fate.LOST_PEER
        if _TIMED_OUT.search(text):
            return Fate.TIMED_OUT
    if row["how"] == "finished" or (row["how"] == "exit_code" and row["exit_code"] == 0):
        return Fate.FINISHED
    killed_by_us = row["source"] == "launcher" and row["how"] == "signal"
    asked = killed_by_us or row["signal"] in _ASKED_TO_END or row["exit_code"] in (130, 143)
    if asked or row["how"] == "stopped" or _INTERRUPTED.search(text):
        return Fate.ENDED
    return Fate.FAILED


def _with_outside_sigterm(endings: dict[int, Ending], status: str | None) -> dict[int, Ending]:
    """torchrun ends ranks only after one has failed, so the first SIGTERM came from elsewhere."""
    fates = {ending.fate for ending in endings.values()}
    if status != "crash" or fates - {Fate.ENDED, Fate.LOST_PEER} or Fate.LOST_PEER not in fates:
        return endings
    lost_ns = min((e.time_ns or 0) for e in endings.values() if e.fate is Fate.LOST_PEER)
    ended = [e for e in endings.values() if e.fate is Fate.ENDED]
    early = [e for e in ended if e.time_ns and e.time_ns < lost_ns]
    if len(early) == 1:
        endings[early[0].rank] = replace(early[0], fate=Fate.FAILED)
    return endings
