"""The `cprofile` instrument: the functions in which a rank's main thread spends its time."""

from __future__ import annotations

import cProfile
import os
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any, Callable

from .session import Session
from .side_records import ProvisionalRecords

NAME = "cprofile"

_OWN_FOLDER = str(Path(__file__).parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
# What runs a script or imports a module: each would rank as high as all that it encloses.
_MACHINERY_FILES = ("<frozen importlib", "<frozen runpy>", _STANDARD_LIBRARY + "runpy.py")
_MACHINERY_BUILTINS = ("builtins.exec>", "builtins.__import__>", "_lsprof.Profiler")
# Python reserves 0 to 2 and 5 for debuggers, coverage, profilers and optimizers.
_SPARE_MONITORING_ID = 4


def install(session: Session) -> None:
    top = (session.spec["instruments"][NAME] or {}).get("top", 30)
    records = ProvisionalRecords(session.folder, NAME)
    profile = cProfile.Profile()
    stop = _start(profile)
    os.register_at_fork(after_in_child=stop)
    is_finished = False

    def write() -> None:
        records.replace({"top_functions": top_functions(profile.getstats(), top)})

    def flush() -> None:
        if not is_finished:
            write()
            session.report(NAME, "partial", "calls that had not returned are not counted")

    def finish() -> None:
        nonlocal is_finished
        is_finished = True
        was_running = stop()
        write()
        if was_running:
            session.report(NAME, "ok")
        else:
            cause = "the script's own profiler or torch_profiler.with_stack took over part way"
            session.report(NAME, "partial", f"{cause}: use one of them at a time")

    session.on("flush", NAME, flush)
    session.on("finish", NAME, finish)


def top_functions(entries: list[Any], top: int) -> list[dict[str, Any]]:
    """By cumulative time. A third of the places go to the highest own times.

    Otherwise the chain of callers above one slow call can fill the list and push the call out.
    """
    entries = [entry for entry in entries if not _is_machinery(entry.code)]
    by_own = sorted(entries, key=lambda entry: -entry.inlinetime)
    rest = sorted(by_own[top // 3 :], key=lambda entry: -entry.totaltime)
    chosen = (by_own[: top // 3] + rest)[:top]
    return [_row(entry) for entry in sorted(chosen, key=lambda entry: -entry.totaltime)]


def short_path(filename: str) -> str:
    """A library's file from its package on; any other from the working folder, or its name."""
    for folder in _PACKAGE_FOLDERS:
        _, found, inside = filename.rpartition(f"{os.sep}{folder}{os.sep}")
        if found:
            return inside
    for root in (_STANDARD_LIBRARY, str(Path.cwd()) + os.sep):
        if filename.startswith(root) and root != os.sep * 2:
            return filename[len(root) :]
    return Path(filename).name if filename.startswith((os.sep, "..")) else filename


def _row(entry: Any) -> dict[str, Any]:
    is_builtin = isinstance(entry.code, str)
    return {
        "function": entry.code if is_builtin else entry.code.co_name,
        "filename": None if is_builtin else short_path(entry.code.co_filename),
        "line": None if is_builtin else entry.code.co_firstlineno,
        "calls": entry.callcount,
        "own_seconds": entry.inlinetime,
        "cumulative_seconds": entry.totaltime,
    }


def _is_machinery(code: Any) -> bool:
    if isinstance(code, str):
        return any(name in code for name in _MACHINERY_BUILTINS)
    if code.co_filename.startswith((_OWN_FOLDER, *_MACHINERY_FILES)):
        return True
    # The body of each module that a library imports. The package's own stands for them all.
    is_installed = any(folder in code.co_filename for folder in _PACKAGE_FOLDERS)
    return (
        is_installed
        and code.co_name == "<module>"
        and (short_path(code.co_filename).partition(os.sep)[2] not in ("", "__init__.py"))
    )


def _start(profile: cProfile.Profile) -> Callable[[], bool]:
    """Returns what stops it, which tells whether it was still running."""
    profile.enable()
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is not None:
        return _confine_to_this_thread(profile, monitoring)

    def stop() -> bool:
        installed: object = sys.getprofile()
        is_running = installed is profile
        if is_running:
            profile.disable()
        return is_running

    return stop


def _confine_to_this_thread(profile: cProfile.Profile, monitoring: Any) -> Callable[[], bool]:
    """From Python 3.12 cProfile mixes all threads into one stack, and refuses a second profile.

    So its callbacks move to another tool id, behind a check of the thread.
    """
    main_thread, current_thread = threading.get_ident(), threading.get_ident

    def confined(callback: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *event: callback(*event) if current_thread() == main_thread else None

    events = monitoring.get_events(monitoring.PROFILER_ID)
    callbacks = {
        event: monitoring.register_callback(monitoring.PROFILER_ID, event, None)
        for event in vars(monitoring.events).values()
        if event
    }
    profile.disable()
    monitoring.use_tool_id(_SPARE_MONITORING_ID, "ranktrace")
    for event, callback in callbacks.items():
        if callback is not None:
            monitoring.register_callback(_SPARE_MONITORING_ID, event, confined(callback))
    monitoring.set_events(_SPARE_MONITORING_ID, events)

    def stop() -> bool:
        monitoring.set_events(_SPARE_MONITORING_ID, 0)
        return True

    return stop
