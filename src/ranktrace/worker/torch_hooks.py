"""The places where the `torch_profiler` instrument has to get between a script and torch."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable


def before_any_profiler(listener: Callable[[], None]) -> None:
    """Before torch.profiler, `emit_nvtx` or `emit_itt` begins a session, ours included."""
    module = sys.modules["torch"].autograd.profiler

    def announced(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            listener()
            return function(*args, **kwargs)

        return call

    module.profile._prepare_trace = announced(module.profile._prepare_trace)
    for name in ("emit_nvtx", "emit_itt"):
        profiler = getattr(module, name)
        profiler.__enter__ = announced(profiler.__enter__)


class OptimizerExit:
    """Puts a function off until the running `Optimizer.step` has returned.

    Step hooks run inside that call's range. A step that began there would overlap the range
    without nesting in it, and trace viewers drop one of the two.
    """

    def __init__(self) -> None:
        self._depth = 0
        self._waiting: list[Callable[[], None]] = []
        torch = sys.modules["torch"]
        self._is_compiling = getattr(torch.compiler, "is_compiling", lambda: False)
        optimizer = torch.optim.Optimizer
        add_hooks = optimizer.profile_hook_step
        optimizer.profile_hook_step = staticmethod(lambda step: self._watch(add_hooks(step)))

    def call_after(self, function: Callable[[], None]) -> None:
        if self._depth:
            self._waiting.append(function)
        else:
            function()

    def _watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._is_compiling():
                return step(*args, **kwargs)
            self._depth += 1
            try:
                return step(*args, **kwargs)
            finally:
                self._depth -= 1
                while self._waiting and not self._depth:
                    self._waiting.pop(0)()

        return watched


def mute_forked_children(is_recording: Callable[[], bool]) -> None:
    """A data loader forked during a session would go on recording for as long as it lives."""

    def mute() -> None:
        if is_recording():
            sys.modules["torch"].autograd._enable_record_function(False)
            sys.setprofile(None)  # with_stack

    os.register_at_fork(after_in_child=mute)
