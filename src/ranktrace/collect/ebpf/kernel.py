"""Kernels on which a probe would end the worker."""

from __future__ import annotations

import platform
import re
from contextlib import suppress
from pathlib import Path

from ranktrace.collect.ebpf.bpftrace import UnavailableError

# From 6.11 a return probe on x86-64 makes a system call in the probed process. Until these patch
# releases seccomp saw that call, and a container's filter, not knowing it, crashed the process.
_FIRST_SAFE_PATCH = {(6, 11): None, (6, 12): 14, (6, 13): 3}


def check_return_probes_are_safe(pid: int) -> None:
    release = re.match(r"(\d+)\.(\d+)\.(\d+)", platform.release())
    if not release or platform.machine() != "x86_64":
        return
    major, minor, patch = map(int, release.groups())
    first_safe = _FIRST_SAFE_PATCH.get((major, minor), 0)
    if (first_safe is None or patch < first_safe) and _is_filtered(pid):
        raise UnavailableError(
            f"on Linux {release[0]} a return probe can crash a process under a seccomp filter, as "
            "the workers are: use Linux 6.14, or --security-opt seccomp=unconfined on the container"
        )


def _is_filtered(pid: int) -> bool:
    with suppress(OSError):
        return b"\nSeccomp:\t2" in Path(f"/proc/{pid}/status").read_bytes()
    return False
