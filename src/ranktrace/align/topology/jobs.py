"""The processes in the logs, and which of them ran together: a file can hold several launches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

Row = dict[str, Any]
ProcessKey = tuple[str, str, int]

PROCESS = ("file", "host", "pid")


@dataclass
class Process:
    file: str
    host: str
    pid: int
    first: int
    last: int
    communicators: list[Row] = field(default_factory=list)
    # One of these is filled: a process is one rank, or it has a rank on each of several GPUs.
    rank: int | None = None
    ranks_by_device: dict[int, int] = field(default_factory=dict)

    @property
    def ranked(self) -> bool:
        return self.rank is not None or bool(self.ranks_by_device)

    @property
    def largest(self) -> int:
        return max((row["nranks"] or 0 for row in self.communicators), default=0)

    def rank_on(self, device: int | None) -> int | None:
        if self.rank is not None or device is None:
            return self.rank
        return self.ranks_by_device.get(device)


@dataclass
class Job:
    processes: list[Process] = field(default_factory=list)
    # Known once its largest communicators are seen to be the whole job.
    world_size: int | None = None


def find_processes(threads: pl.DataFrame, communicators: list[Row]) -> dict[ProcessKey, Process]:
    spans = threads.group_by(PROCESS).agg(pl.min("first"), pl.max("last")).sort("file", "first")
    processes = {row[:3]: Process(*row) for row in spans.iter_rows()}
    for row in communicators:
        key = (row["file"], row["host"], row["pid"])
        process = processes.setdefault(key, Process(*key, row["ordinal"], row["ordinal"]))
        process.communicators.append(row)
    return processes


def find_jobs(processes: dict[ProcessKey, Process]) -> list[Job]:
    """The n-th launch in one host's file goes with the n-th in another's."""
    by_file = defaultdict(list)
    for process in processes.values():
        by_file[process.file].append(process)
    jobs: dict[int, Job] = defaultdict(Job)
    for members in by_file.values():
        for launch, process in _launches(members):
            jobs[launch].processes.append(process)
    return list(jobs.values())


def _launches(processes: list[Process]) -> Iterator[tuple[int, Process]]:
    """Silence alone does not end a launch: files of one process each are often concatenated."""
    launch, end, size = 0, -1, 0
    taken: set[int] = set()
    for process in processes:
        largest = process.largest
        claims = {row["comm_rank"] for row in process.communicators if row["nranks"] == largest}
        claims.discard(None)
        full = bool(claims) and len(taken) == size > 0
        if process.first > end and (claims & taken or full):
            launch, taken, size = launch + 1, set(), 0
        taken |= claims
        end, size = max(end, process.last), max(size, largest)
        yield launch, process
