"""The optional measurements of a `Profiler` event: peak memory and time on the GPU."""

from __future__ import annotations

from typing import Any

from .memory import peak_between, read_rss, read_rss_counter, read_vram, started_cuda


class MemoryMeter:
    def __init__(self) -> None:
        self._rss, self._rss_counter, self._vram = read_rss(), read_rss_counter(), read_vram()
        self.rss_peak: int | None = None
        self.vram_peak: int | None = None

    def stop(self) -> None:
        rss = read_rss()
        if rss is not None:
            self.rss_peak = max(
                self._rss or 0, peak_between(rss, read_rss_counter(), self._rss_counter)
            )
        for device, now in read_vram().items():
            then = self._vram.get(device)
            held, counter = (then.allocated, then.allocated_peak) if then else (0, 0)
            peak = peak_between(now.allocated, now.allocated_peak, counter)
            self.vram_peak = max(self.vram_peak or 0, held, peak)


class DeviceTimer:
    """Two CUDA events on the stream that was current when the event began."""

    def __init__(self, cuda: Any, stream: Any) -> None:
        self._cuda = cuda
        self._stream = stream
        self._elapsed_ns: int | None = None
        self._marks = [self._mark()]

    @classmethod
    def start(cls, device: int | str | None) -> DeviceTimer | None:
        cuda = started_cuda()
        # An event recorded into a CUDA graph cannot be timed.
        if cuda is None or cuda.is_current_stream_capturing():
            return None
        if isinstance(device, str) and not device.startswith("cuda"):
            return None
        if isinstance(device, int) and not 0 <= device < cuda.device_count():
            return None
        return cls(cuda, cuda.current_stream(device))

    def stop(self) -> None:
        if not self._cuda.is_current_stream_capturing():
            self._marks.append(self._mark())

    def is_done(self) -> bool:
        if len(self._marks) < 2:
            return True
        return not self._cuda.is_current_stream_capturing() and bool(self._marks[1].query())

    def elapsed_ns(self) -> int | None:
        """Waits for the GPU to get there."""
        marks = self._marks
        if len(marks) == 2:
            marks[1].synchronize()
            self._elapsed_ns = round(marks[0].elapsed_time(marks[1]) * 1e6)
            self._marks = []
        return self._elapsed_ns

    def _mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event
