"""Watching the lines that a script writes to a text stream, without changing what is written."""

from __future__ import annotations

from typing import Any, Callable

_MAX_LINE = 4096


def watch_lines(stream: Any, on_line: Callable[[str], None]) -> None:
    """The stream keeps its identity and its descriptor, so a crash loses no output to a pipe."""
    write = stream.write
    unfinished = ""

    def watched_write(text: str) -> Any:
        nonlocal unfinished
        written = write(text)
        # A progress bar ends its lines with a carriage return.
        *lines, rest = (unfinished + text).replace("\r", "\n").split("\n")
        unfinished = rest[:_MAX_LINE]
        for line in lines:
            if line:
                on_line(line[:_MAX_LINE])
        return written

    stream.write = watched_write
