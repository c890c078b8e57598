"""`StageProfiler`, for a script's own code, and the entry point of the `stages` instrument."""

from __future__ import annotations

import atexit
import contextlib
import threading
from typing import Any

from .automatic_stages import install
from .memory import reset_vram_peaks
from .sampler import Sampler, Stage
from .side_records import script_records
from .stage_records import write_stage

__all__ = ["StageProfiler", "install"]


class StageProfiler:
    """Time, CPU, memory and VRAM for each consecutive stage of a program.

    >>> stages = StageProfiler()
    >>> stages.stage("load")
    >>> with stages.stage("train"):
    ...     train()
    >>> rows = stages.finish()

    A background thread samples the process every `interval_ms`, from the first `stage` until
    `finish`. Opening a stage resets torch's peak memory statistics once CUDA has been started.
    """

    def __init__(self, interval_ms: float = 50) -> None:
        if not 0 < interval_ms < float("inf"):
            raise ValueError(f"interval_ms must be above 0, not {interval_ms!r}")
        self._interval_s = interval_ms / 1000
        self._lock = threading.RLock()
        self._sampler: Sampler | None = None
        self._current: Stage | None = None
        self._rows: list[dict[str, Any]] = []

    def stage(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Close the current stage and open the next. A `with` block also closes it at its end."""
        with self._lock:
            if self._sampler is None:
                self._sampler = Sampler(self._interval_s)
                atexit.register(self.finish)
            self._close(self._current)
            with self._sampler.lock:
                reset_vram_peaks()
                self._current = self._sampler.open(str(name), "script", self._sampler.read())
            return _StageBlock(self, self._current)

    def finish(self) -> list[dict[str, Any]]:
        """Close the current stage, stop sampling, and return one row for each stage so far."""
        with self._lock:
            self._close(self._current)
            if self._sampler is not None:
                self._sampler.stop()
                self._sampler = None
                atexit.unregister(self.finish)
            return [dict(row) for row in self._rows]

    def __enter__(self) -> StageProfiler:
        return self

    def __exit__(self, *exception: object) -> None:
        self.finish()

    def _close(self, stage: Stage | None) -> None:
        with self._lock:
            if stage is None or stage is not self._current or self._sampler is None:
                return
            with self._sampler.lock:
                self._sampler.read()
                self._sampler.close(stage)
            self._current = None
            self._rows.append(stage.row())
            records = script_records()
            if records is not None:
                with contextlib.suppress(OSError):
                    write_stage(records, stage)


class _StageBlock:
    def __init__(self, profiler: StageProfiler, stage: Stage) -> None:
        self._profiler = profiler
        self._stage = stage

    def __enter__(self) -> None:
        return None

    def __exit__(self, *exception: object) -> None:
        self._profiler._close(self._stage)
