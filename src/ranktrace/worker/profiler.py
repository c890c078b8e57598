"""`Profiler`: named, timed events from a script's own code."""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import itertools
import os
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from time import perf_counter_ns
from typing import Any, Callable, TypeVar, cast

from . import events as formats
from .event_meters import DeviceTimer, MemoryMeter
from .events import Event
from .mirrors import find_nvtx, open_ranges, show_marker, torch_is_recording
from .records import RecordFile
from .side_records import script_records

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SETTLE_EVERY_NS = 1_000_000_000


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.thread = threading.get_native_id()  # a system call, so made once for each thread


_this = _ThreadState()
_ids = itertools.count(1)
# For the rare paths. Beginning and ending an event use only operations that are atomic.
_lock = threading.RLock()


def _renew_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _this.thread = threading.get_native_id()


os.register_at_fork(after_in_child=_renew_after_fork)


class Profiler:
    """Records events between `start` and `stop`, or inside a `with` block. Safe across threads.

    >>> with Profiler() as profiler:
    ...     with profiler.scope("forward", "kernel"):
    ...         model(batch)
    >>> print(profiler.to_text())

    An event's type is "kernel", "memory", "synchronization", "api_call", "marker" or any other
    string.

    Args:
        max_events: events beyond this many are dropped and counted. None keeps all.
        event_types: record only these types. None records all.
        track_memory: measure each event's peak RSS and VRAM.
        device_timing: time each event on the GPU too, with CUDA events.
    """

    def __init__(
        self,
        *,
        max_events: int | None = 1_000_000,
        event_types: Iterable[str] | None = None,
        track_memory: bool = False,
        device_timing: bool = False,
    ) -> None:
        if max_events is not None and max_events < 0:
            raise ValueError(f"max_events must be 0 or more, or None, not {max_events!r}")
        if isinstance(event_types, str):
            event_types = [event_types]
        self._max_events = float("inf") if max_events is None else max_events
        self._types = None if event_types is None else frozenset(event_types)
        self._track_memory = track_memory
        self._device_timing = device_timing
        self._enabled = False
        self._open: dict[int, tuple[Any, ...]] = {}
        self._mirrors: dict[int, list[Callable[[], object]]] = {}
        self._ended: list[tuple[Any, ...]] = []  # not yet turned into an Event
        self._events: list[Event] = []
        self._slots = itertools.count()
        self._dropped = 0
        self._overhead_ns = 0
        self._records: RecordFile | None = None
        self._pid = os.getpid()

    def start(self) -> None:
        """Begin or resume recording. Earlier events are kept."""
        with _lock:
            if self._enabled:
                return
            self._unix_offset_ns = time.time_ns() - perf_counter_ns()
            self._settle_at_ns = perf_counter_ns() + _SETTLE_EVERY_NS
            self._nvtx = find_nvtx()
            self._records, self._pid = script_records(), os.getpid()
            if self._records is not None:
                atexit.register(self.stop)
            self._enabled = True

    def stop(self) -> None:
        """Stop recording. Events still open end here, with `unfinished` in their metadata."""
        with _lock:
            self._enabled = False
            for event_id in self._open.copy():
                self._end(event_id, perf_counter_ns(), unfinished=True)
            self._settle(wait=True)
            atexit.unregister(self.stop)

    def clear(self) -> None:
        """Forget all events, open ones too, and the statistics. Recording stays on or off."""
        with _lock:
            self._settle(wait=True)
            self._open.clear()
            self._events, self._slots = [], itertools.count()
            self._dropped = self._overhead_ns = 0

    def is_enabled(self) -> bool:
        return self._enabled

    def __enter__(self) -> Profiler:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def scope(
        self,
        name: str,
        event_type: str = "custom",
        device: int | str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> _Scope:
        """An event around a `with` block, or around each call of the function it decorates."""
        scope = _Scope()
        scope.profiler = self
        scope.arguments = (name, event_type, device, metadata)
        scope.entered = None
        return scope

    def begin(
        self,
        name: str,
        event_type: str = "custom",
        device: int | str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> int | None:
        """Open an event and return its id, or None when it is not recorded."""
        return self._begin((name, event_type, device, metadata), False) if self._enabled else None

    def end(self, event_id: int | None) -> None:
        """Close an event, from any thread. None, or an id that is not open, is ignored."""
        if event_id is None:
            return
        self._end(event_id, perf_counter_ns())

    def mark(
        self, name: str, device: int | str | None = None, metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Record an instant, as an event of type "marker"."""
        entered_ns = perf_counter_ns()
        if not self._enabled or not self._admits("marker"):
            return
        show_marker(str(name), self._nvtx)
        begun = (next(_ids), name, "marker", device, dict(metadata or {}), _this.thread)
        self._keep((*begun, None, None, entered_ns, entered_ns), entered_ns)

    def events(self) -> list[Event]:
        """The events that have ended, in the order they began. Waits for their GPU timings."""
        with _lock:
            self._settle(wait=True)
            return sorted(self._events, key=lambda event: event.id)

    def stats(self) -> dict[str, Any]:
        """Counts and time by type, mean kernel time, peak memory, drops and overhead."""
        return self._snapshot()[1]

    def to_text(self, path: str | os.PathLike[str] | None = None) -> str:
        """A summary by type and by name. Every format is also written to `path`, if given."""
        return _written(formats.as_text(*self._snapshot()), path)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The statistics and every event."""
        return _written(formats.as_json(*self._snapshot()), path)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """One row for each event. Text that a spreadsheet would run gets a leading apostrophe."""
        return _written(formats.as_csv(self.events()), path)

    def to_chrome_trace(self, path: str | os.PathLike[str] | None = None) -> str:
        """A timeline for Perfetto or chrome://tracing."""
        return _written(formats.as_chrome_trace(self.events()), path)

    def _snapshot(self) -> tuple[list[Event], dict[str, Any]]:
        with _lock:
            events, dropped, overhead_ns = self.events(), self._dropped, self._overhead_ns
        return events, formats.summarize(events, dropped=dropped, overhead_ns=overhead_ns)

    def _admits(self, event_type: str) -> bool:
        if self._types is not None and event_type not in self._types:
            return False
        if next(self._slots) < self._max_events:
            return True
        with _lock:
            self._dropped += 1
        return False

    def _begin(self, arguments: tuple[Any, ...], nested: bool) -> int | None:
        entered_ns = perf_counter_ns()
        name, event_type, device, metadata = arguments
        if not self._admits(event_type):
            return None
        event_id = next(_ids)
        if self._nvtx is not None or torch_is_recording():
            self._mirrors[event_id] = open_ranges(str(name), self._nvtx, nested=nested)
        self._open[event_id] = (
            event_id,
            name,
            event_type,
            device,
            dict(metadata) if metadata else None,
            _this.thread,
            MemoryMeter() if self._track_memory else None,
            DeviceTimer.start(_device_label(device)) if self._device_timing else None,
            entered_ns,
            perf_counter_ns(),
        )
        return event_id

    def _end(self, event_id: int, end_ns: int, unfinished: bool = False) -> None:
        begun = self._open.pop(event_id, None)
        if begun is not None:
            if self._device_timing and begun[7] is not None:
                begun[7].stop()
            if self._track_memory:
                begun[6].stop()
        # A range in NVTX belongs to its thread, so it outlives a `stop` or `clear` from another.
        if self._mirrors and not unfinished:
            for close in self._mirrors.pop(event_id, ()):
                close()
        if begun is not None:
            self._keep(begun, end_ns, unfinished)

    def _keep(self, begun: tuple[Any, ...], end_ns: int, unfinished: bool = False) -> None:
        self._ended.append((begun, end_ns, unfinished, perf_counter_ns()))
        # A campaign's job can be killed, and CUDA events should not pile up.
        if end_ns > self._settle_at_ns and (self._records is not None or self._device_timing):
            self._settle_at_ns = end_ns + _SETTLE_EVERY_NS
            with _lock:
                began_ns = perf_counter_ns()
                self._settle(wait=False)
                self._overhead_ns += perf_counter_ns() - began_ns

    def _settle(self, *, wait: bool) -> None:
        """Turns ended events into `Event`s, away from the path that has to be fast."""
        settled = []
        for begun, end_ns, unfinished, left_ns in self._ended[:]:
            event_id, name, kind, device, metadata, thread, memory, timer, entered_ns, start_ns = (
                begun
            )
            if timer is not None and not wait and not timer.is_done():
                break
            event = Event(
                id=event_id,
                name=str(name),
                type=str(kind),
                device=_device_label(device),
                thread=thread,
                start_ns=start_ns + self._unix_offset_ns,
                duration_ns=end_ns - start_ns,
                device_duration_ns=timer.elapsed_ns() if timer else None,
                rss_peak_bytes=memory.rss_peak if memory else None,
                vram_peak_bytes=memory.vram_peak if memory else None,
                metadata={**(metadata or {}), **({"unfinished": True} if unfinished else {})},
            )
            settled.append(event)
            self._overhead_ns += (start_ns - entered_ns) + (left_ns - end_ns)
        del self._ended[: len(settled)]
        self._events += settled
        # A forked process holds a copy of events that its parent will write.
        if self._records is not None and self._pid == os.getpid():
            with contextlib.suppress(OSError):
                self._records.write_many("spans", map(formats.as_span, settled))


class _Scope:
    """Has no `__init__`: that call alone is a large part of what a disabled scope may cost."""

    __slots__ = ("arguments", "entered", "profiler")
    profiler: Profiler
    arguments: tuple[Any, ...]
    entered: tuple[int | None, Any] | None  # a linked stack, so that one scope can nest in itself

    def __enter__(self) -> None:
        if self.profiler._enabled:
            self.entered = (self.profiler._begin(self.arguments, True), self.entered)
        elif self.entered is not None:
            self.entered = (None, self.entered)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.entered is not None:
            event_id, self.entered = self.entered
            if event_id is not None:
                self.profiler._end(event_id, perf_counter_ns())

    def __call__(self, function: _Function) -> _Function:
        profiler, arguments = self.profiler, self.arguments

        def call(*args: Any, **kwargs: Any) -> Any:
            with profiler.scope(*arguments):
                return function(*args, **kwargs)

        async def await_call(*args: Any, **kwargs: Any) -> Any:
            event_id = profiler.begin(*arguments)  # tasks interleave, so their ranges do not nest
            try:
                return await function(*args, **kwargs)
            finally:
                profiler.end(event_id)

        wrapper = await_call if inspect.iscoroutinefunction(function) else call
        return cast(_Function, functools.wraps(function)(wrapper))


def _device_label(device: object) -> int | str | None:
    return device if device is None or isinstance(device, int) else str(device)


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        Path(path).write_bytes(text.encode(errors="backslashreplace"))
    return text
