"""Turns what an unmodified script does with torch into the session's events."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from .session import Event, Session


class _AfterTorchImport:
    """We must not import torch first: scripts set variables that torch reads as it loads."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_tell(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            self._callback()

        spec.loader.exec_module = execute_then_tell  # type: ignore[method-assign]
        return spec


def install(session: Session, on_new_group: Callable[[], None]) -> None:
    def wrap(name: str, before: Callable[..., None], after: Callable[[], None]) -> None:
        original = getattr(sys.modules.get("torch.distributed"), name, None)
        if original is None:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            before(*args, **kwargs)
            result = original(*args, **kwargs)
            with session.guard("worker"):
                after()
            return result

        # torch's own modules hold it by name too: `init_device_mesh` sets up the default group.
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("torch.distributed") and vars(module).get(name) is original:
                setattr(module, name, wrapper)

    def emitting(event: Event) -> Callable[..., None]:
        return lambda *_, **__: session.emit(event)

    def destroying(group: Any = None) -> None:
        if group is None or group is sys.modules["torch.distributed"].group.WORLD:
            session.emit("group_destroying")

    def nothing(*_: Any, **__: Any) -> None:
        pass

    def torch_imported() -> None:
        with session.guard("worker"):
            wrap("init_process_group", emitting("group_creating"), emitting("group_ready"))
            wrap("destroy_process_group", destroying, nothing)
            wrap("new_group", nothing, on_new_group)
            wrap("split_group", nothing, on_new_group)
        session.emit("torch_imported")

    session.on("group_ready", "worker", on_new_group)
    if "torch" in sys.modules:
        torch_imported()
    else:
        sys.meta_path.insert(0, _AfterTorchImport(torch_imported))
