"""The wall time and peak memory of a command, with all its processes counted. Linux only."""

from __future__ import annotations

import os
import re
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_SAMPLE_EVERY_S = 0.05
_MEMORY = re.compile(r"VmHWM:\s*(\d+) kB\nVmRSS:\s*(\d+) kB")
_TAIL_CHARACTERS = 2000


class BenchmarkError(Exception):
    """A command failed, or two answers differ."""


class Cost(NamedTuple):
    seconds: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mb:,.0f} MB"


def measure(command: Sequence[str | Path], log: Path, cwd: Path | None = None) -> Cost:
    # An installed package has its bytecode.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    ended = threading.Event()
    samples = [0]

    def sample(root: int) -> None:
        while not ended.wait(_SAMPLE_EVERY_S):
            samples.append(_resident_kib(root))

    with log.open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=cwd, env=env)
        sampler = threading.Thread(target=sample, args=[process.pid], daemon=True)
        sampler.start()
        status = process.wait()
        seconds = time.perf_counter() - started
    ended.set()
    sampler.join()
    if status:
        tail = log.read_text(errors="replace")[-_TAIL_CHARACTERS:]
        raise BenchmarkError(f"{' '.join(map(str, command))} ended with status {status}:\n{tail}")
    return Cost(seconds, max(samples) * 1024 / 1e6)


def _resident_kib(root: int) -> int:
    """The sum over the tree now, or one process's own peak if a sample has missed that."""
    total = highest = 0
    pending = [root]
    while pending:
        process = Path("/proc", str(pending.pop()))
        with suppress(OSError):
            if found := _MEMORY.search((process / "status").read_text()):
                highest, total = max(highest, int(found[1])), total + int(found[2])
            for thread in (process / "task").iterdir():
                with suppress(OSError):
                    pending += map(int, (thread / "children").read_text().split())
    return max(total, highest)
