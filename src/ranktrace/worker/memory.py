"""How much memory this process holds, read without importing torch or starting CUDA."""

from __future__ import annotations

import ctypes
import resource
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, NamedTuple

PAGE_BYTES = resource.getpagesize()


class Vram(NamedTuple):
    """Bytes in torch's allocator on one GPU. The peaks are since torch's counters were reset."""

    allocated: int
    allocated_peak: int
    reserved: int
    reserved_peak: int


def started_cuda() -> Any:
    """`torch.cuda` once the workload has started CUDA, and None until then."""
    cuda = sys.modules.get("torch.cuda")
    # The module is listed before its import is complete.
    is_initialized = getattr(cuda, "is_initialized", None)
    return cuda if is_initialized is not None and is_initialized() else None


def read_vram(devices: Sequence[int] = ()) -> dict[int, Vram]:
    """Of every GPU unless some are named: the current device is a setting of each thread."""
    cuda = started_cuda()
    if cuda is None:
        return {}
    found = {}
    for device in devices or range(cuda.device_count()):
        try:
            stats = cuda.memory_stats_as_nested_dict(device)
        except RuntimeError:  # A pluggable allocator keeps no statistics.
            continue
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        found[device] = Vram(
            allocated["current"], allocated["peak"], reserved["current"], reserved["peak"]
        )
    return found


def reset_vram_peaks() -> None:
    for device, vram in read_vram().items():
        if vram.reserved_peak:
            started_cuda().reset_peak_memory_stats(device)


def read_rss() -> int | None:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * PAGE_BYTES
    except OSError:
        return None


def read_rss_counter() -> int:
    """The most that this process has held. `getrusage` would start at its parent's figure."""
    try:
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024
    except (OSError, IndexError):
        return 0


def peak_between(current: int, counter: int, counter_before: int) -> int:
    """The most that is known to have been held since an earlier reading.

    A high-water counter that has moved was reached in between, however briefly. One that has not
    says nothing about that time.
    """
    return max(current, counter) if counter != counter_before else current


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, of which one counter is needed."""

    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("uordblks", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_meter() -> Callable[[], int]:
    """A reader of the bytes in small allocations, which leaves out large tensors and libraries.

    Where glibc cannot tell, it reads the resident size.
    """
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is not None:
        mallinfo2.restype = _MallocInfo
        # Next to nothing in use means that another allocator has been preloaded.
        if mallinfo2().uordblks > 1 << 20:
            return lambda: int(mallinfo2().uordblks)
    return lambda: read_rss() or 0
