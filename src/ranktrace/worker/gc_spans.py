"""Garbage collections as spans."""

from __future__ import annotations

import gc
import heapq
import json
import threading
import time
from typing import Any


class Collections:
    """Keeps the longest collections since the last `take`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._longest: list[tuple[int, int, int, int, int]] = []
        self._began_ns = 0
        gc.callbacks.append(self._observe)

    def take(self) -> list[dict[str, Any]]:
        taken, self._longest = self._longest, []
        return [
            {
                "source": "gc",
                "category": "gc",
                "name": "gc",
                "start_ns": end_ns - duration_ns,
                "duration_ns": duration_ns,
                "tid": tid,
                "detail": json.dumps({"generation": generation, "collected": collected}),
            }
            for duration_ns, end_ns, generation, collected, tid in sorted(
                taken, key=lambda collection: collection[1]
            )
        ]

    def stop(self) -> None:
        if self._observe in gc.callbacks:
            gc.callbacks.remove(self._observe)

    def _observe(self, phase: str, info: dict[str, int]) -> None:
        # No lock: collections do not overlap, and one can begin while any lock is held.
        if phase == "start":
            self._began_ns = time.perf_counter_ns()
            return
        duration_ns = time.perf_counter_ns() - self._began_ns
        longest = self._longest
        is_full = len(longest) >= self._limit
        if self._began_ns and (not is_full or duration_ns > longest[0][0]):
            tid = threading.get_native_id()
            entry = (duration_ns, time.time_ns(), info["generation"], info["collected"], tid)
            if is_full:
                heapq.heapreplace(longest, entry)
            else:
                heapq.heappush(longest, entry)
