"""Readings of this process's CPU time, memory and threads, summed up over stretches of time."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from .memory import PAGE_BYTES, Vram, peak_between, read_rss_counter, read_vram

# Positions in /proc/<pid>/stat after the command name, which can itself hold spaces.
_THREADS_FIELD = 17
_RSS_FIELD = 21
# A rank sees all the GPUs of its node and uses one. Asking each costs time under the GIL.
_SAMPLES_PER_GPU_SEARCH = 20


class Reading(NamedTuple):
    time_ns: int
    steady_ns: int
    cpu_ns: int
    run_queue_ns: int | None
    rss: int | None
    rss_counter: int
    threads: int | None
    vram: dict[int, Vram]

    def cpu_pct(self, since: Reading) -> float | None:
        return _percent(self.cpu_ns - since.cpu_ns, self.steady_ns - since.steady_ns)

    def run_queue_pct(self, since: Reading) -> float | None:
        if self.run_queue_ns is None or since.run_queue_ns is None:
            return None
        return _percent(self.run_queue_ns - since.run_queue_ns, self.steady_ns - since.steady_ns)

    def vram_allocated(self) -> int | None:
        return max((vram.allocated for vram in self.vram.values()), default=None)


class Stage:
    """The extremes of the readings taken since it was opened."""

    def __init__(self, name: str, origin: str, first: Reading) -> None:
        self.name = name
        self.origin = origin
        self.first = self.last = first
        self._rss = first.rss
        self._threads = first.threads
        self._cpu_pct: float | None = None
        self._allocated = first.vram_allocated()
        self._reserved = max((vram.reserved for vram in first.vram.values()), default=None)

    def add(self, reading: Reading, cpu_pct: float | None) -> None:
        before, self.last = self.last, reading
        self._cpu_pct = _larger(self._cpu_pct, cpu_pct)
        self._threads = _larger(self._threads, reading.threads)
        if reading.rss is not None:
            rss = peak_between(reading.rss, reading.rss_counter, before.rss_counter)
            self._rss = _larger(self._rss, rss)
        for device, now in reading.vram.items():
            then = before.vram.get(device, Vram(0, 0, 0, 0))
            allocated = peak_between(now.allocated, now.allocated_peak, then.allocated_peak)
            reserved = peak_between(now.reserved, now.reserved_peak, then.reserved_peak)
            self._allocated = _larger(self._allocated, allocated)
            self._reserved = _larger(self._reserved, reserved)

    def row(self) -> dict[str, Any]:
        cpu_pct = self.last.cpu_pct(self.first)
        return {
            "name": self.name,
            "seconds": (self.last.steady_ns - self.first.steady_ns) / 1e9,
            "rss_peak_gb": gigabytes(self._rss),
            "cpu_avg_pct": cpu_pct,
            "cpu_max_pct": _larger(self._cpu_pct, cpu_pct),
            "threads_max": self._threads,
            "vram_peak_gb": gigabytes(self._allocated),
            "vram_reserved_gb": gigabytes(self._reserved),
            "vram_end_gb": gigabytes(self.last.vram_allocated()),
            "start_ns": self.first.time_ns,
        }


class Sampler:
    """Feeds the open stages from a thread of its own, and at each of their ends."""

    def __init__(
        self, interval_s: float, on_sample: Callable[[Reading], None] | None = None
    ) -> None:
        # Re-entrant: a signal handler can print a line that opens a stage.
        self.lock = threading.RLock()
        self._interval_s = interval_s
        self._on_sample = on_sample
        self._stages: list[Stage] = []
        # Kept open: every system call of the sampler takes the GIL from the workload once more.
        self._stat = _open(f"/proc/{os.getpid()}/stat")
        self._schedstat = _open(f"/proc/{os.getpid()}/schedstat")
        self._stopped = False
        self._wake = threading.Lock()
        self._wake.acquire()
        self._thread = threading.Thread(target=self._run, name="ranktrace-sampler", daemon=True)
        self._thread.start()

    def read(self, devices: Sequence[int] = ()) -> Reading:
        with self.lock:
            reading = self._take_reading(devices)
            for stage in self._stages:
                # The kernel books other threads' CPU time by ticks, so a short gap reads too high.
                is_long = reading.steady_ns - stage.last.steady_ns >= self._interval_s * 0.5e9
                stage.add(reading, reading.cpu_pct(stage.last) if is_long else None)
            return reading

    def open(self, name: str, origin: str, first: Reading) -> Stage:
        stage = Stage(name, origin, first)
        self._stages = [*self._stages, stage]
        return stage

    def close(self, stage: Stage) -> None:
        self._stages = [other for other in self._stages if other is not stage]

    def stop(self) -> None:
        """Call it without holding `lock`."""
        if self._stopped:
            return
        self._stopped = True
        self._wake.release()
        if threading.current_thread() is not self._thread:
            self._thread.join()
        with self.lock:
            for descriptor in (self._stat, self._schedstat):
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            self._stat = self._schedstat = -1

    def _run(self) -> None:
        in_use: list[int] = []
        for count in itertools.count():
            if self._wake.acquire(timeout=self._interval_s):
                return
            reading = self.read(in_use if count % _SAMPLES_PER_GPU_SEARCH else ())
            in_use = [device for device, vram in reading.vram.items() if vram.reserved_peak]
            if self._on_sample is not None:
                self._on_sample(reading)

    def _take_reading(self, devices: Sequence[int]) -> Reading:
        stat = _contents(self._stat).rpartition(b")")[2].split()
        schedstat = _contents(self._schedstat).split()
        vram = read_vram(devices)
        # A kernel that keeps no scheduler statistics reports zeros, also for the time run.
        has_schedstat = len(schedstat) > 1 and schedstat[0] != b"0"
        has_stat = len(stat) > _RSS_FIELD
        return Reading(
            time_ns=time.time_ns(),
            steady_ns=time.perf_counter_ns(),
            cpu_ns=time.process_time_ns(),
            run_queue_ns=int(schedstat[1]) if has_schedstat else None,
            rss=int(stat[_RSS_FIELD]) * PAGE_BYTES if has_stat else None,
            rss_counter=read_rss_counter(),
            threads=int(stat[_THREADS_FIELD]) - 1 if has_stat else None,  # less the sampler
            vram=vram,
        )


def gigabytes(size: int | None) -> float | None:
    return None if size is None else size / 1e9


def _percent(part: int, whole: int) -> float | None:
    return round(100 * part / whole, 2) if whole > 0 else None


def _larger(one: Any, other: Any) -> Any:
    return other if one is None or (other is not None and other > one) else one


def _open(path: str) -> int:
    try:
        return os.open(path, os.O_RDONLY)
    except OSError:
        return -1


def _contents(descriptor: int) -> bytes:
    try:
        return os.pread(descriptor, 1024, 0)
    except OSError:
        return b""
