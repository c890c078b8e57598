"""Settings for a process that imports much, does one job and ends."""

from __future__ import annotations

import atexit
import gc
import os

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def collect_less() -> None:
    """Python would walk all imported modules again and again, and once more as it exits."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def start_no_blas_threads() -> None:
    """numpy's would spin while it is imported. Not for a process that launches a workload."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
