"""What a lab worker does at given points of given steps, besides training.

Stacks and traces quote this folder's names and lines to the diagnosis. So these say only what is
done, never what it will be taken for. ranktrace.lab holds the meaning.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_kept: list[Any] = []
_BUSY_LOOP = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"


def sleep(milliseconds: float) -> None:
    time.sleep(milliseconds / 1000)


def sleep_in_c(milliseconds: float) -> None:
    """Keeps the GIL."""
    while True:
        ctypes.PyDLL(None).sleep(int(milliseconds / 1000))


def multiply(milliseconds: float) -> None:
    matrix = torch.ones(256, 256)
    until = time.thread_time() + milliseconds / 1000
    while time.thread_time() < until:
        torch.mm(matrix, matrix)


def add_up(operators: float) -> None:
    value = torch.ones(4)
    for _ in range(int(operators) // 3):
        value = (value * 0.5 + value).tanh()


def keep_lists(count: float) -> None:
    gc.freeze()
    _kept.append([[] for _ in range(int(count))])


def drop_cycles(count: float) -> None:
    for _ in range(int(count)):
        cycle: list[Any] = []
        cycle.append(cycle)


def collect(_: float) -> None:
    gc.collect()


def keep_tensor(megabytes: float) -> None:
    _kept.append(torch.ones(int(megabytes * 1e6) // 4))


def start_loops(count: float) -> None:
    """They share this rank's cores, and end when it does."""
    command = [sys.executable, "-IS", "-c", _BUSY_LOOP, str(os.getpid())]
    _kept.extend(subprocess.Popen(command) for _ in range(int(count)))


def raise_error(_: float) -> None:
    raise ValueError("the batch has no labels")


def read_address(address: float) -> None:
    ctypes.string_at(int(address))


def signal_self(number: float) -> None:
    os.kill(os.getpid(), signal.Signals(int(number)))


def leave(status: float) -> None:
    sys.exit(int(status))


_ACTIONS: dict[str, Callable[[float], None]] = {
    action.__name__: action
    for action in (
        *(sleep, sleep_in_c, multiply, add_up, keep_lists, drop_cycles, collect, keep_tensor),
        *(start_loops, raise_error, read_address, signal_self, leave),
    )
}


class Cues:
    def __init__(self, path: str) -> None:
        self.rank = int(os.environ["RANK"])
        self.sheet = json.loads(Path(path).read_text(encoding="utf-8"))
        self.step = 0
        self._own = [cue for cue in self.sheet["cues"] if self.rank in cue["ranks"]]

    def play(self, point: str) -> None:
        for cue in self._due(point):
            _ACTIONS[cue["action"]](cue["amount"])

    def choice(self, point: str) -> str | None:
        """At a point where the program itself takes one of several ways."""
        return next((cue["action"] for cue in self._due(point)), None)

    def _due(self, point: str) -> list[dict[str, Any]]:
        return [cue for cue in self._own if cue["point"] == point and self.step in cue["steps"]]
