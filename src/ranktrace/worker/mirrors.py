"""Showing a `Profiler`'s events in NVTX and torch.profiler while those are recording."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any, Callable, NamedTuple


class Nvtx(NamedTuple):
    push: Callable[[str], object]
    pop: Callable[[], object]
    start: Callable[[str], object]
    end: Callable[[Any], object]
    mark: Callable[[str], object]


def find_nvtx() -> Nvtx | None:
    """None unless a tool such as nsys listens, which it announces in this variable."""
    if not os.environ.get("NVTX_INJECTION64_PATH"):
        return None
    try:
        nvtx = importlib.import_module("nvtx")
    except ImportError:
        torch = sys.modules.get("torch")
        if torch is None or torch.version.cuda is None:
            return None
        own = torch.cuda.nvtx
        return Nvtx(own.range_push, own.range_pop, own.range_start, own.range_end, own.mark)
    return Nvtx(nvtx.push_range, nvtx.pop_range, nvtx.start_range, nvtx.end_range, nvtx.mark)


def torch_is_recording() -> bool:
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


def open_ranges(name: str, nvtx: Nvtx | None, *, nested: bool) -> list[Callable[[], object]]:
    """Returns the calls that close them. Only a nested range must close on its own thread."""
    closers: list[Callable[[], object]] = []
    if torch_is_recording():
        record = sys.modules["torch.autograd.profiler"].record_function(name)
        record.__enter__()
        closers.append(functools.partial(record.__exit__, None, None, None))
    if nvtx is not None and nested:
        nvtx.push(name)
        closers.append(nvtx.pop)
    elif nvtx is not None:
        closers.append(functools.partial(nvtx.end, nvtx.start(name)))
    return closers[::-1]


def show_marker(name: str, nvtx: Nvtx | None) -> None:
    for close in open_ranges(name, None, nested=True):
        close()
    if nvtx is not None:
        nvtx.mark(name)
