"""Markdown in which text from a log stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

_LONGEST_CELL = 300
# An underscore inside a word starts no emphasis, and is common in names.
_ACTIVE = re.compile(r"[\\`*\[\]|~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
# GitHub makes links of these whatever is escaped, and a mention sends someone mail.
_LINKED = re.compile(r"((?<![A-Za-z0-9])@[\w/-]+|(?<!\w)#\d+|(?:https?://|www\.)[\w./#-]+)")
_CODE = re.compile(r"`([^`|\\<>]+)`")


def text(value: object, longest: int = _LONGEST_CELL) -> str:
    """One line that shows as written. Only `code in backticks` keeps its meaning."""
    line = " ".join(("" if value is None else str(value)).split())
    if len(line) > longest:
        line = line[:longest].rsplit(" ", 1)[0] + " ..."
    pieces = [
        (piece, bool(outer % 2 or inner % 2))
        for outer, part in enumerate(_CODE.split(line))
        for inner, piece in enumerate([part] if outer % 2 else _LINKED.split(part))
        if piece
    ]
    shown = ""
    for piece, is_code in pieces:
        # Two code spans that touch would read as one with other bounds.
        gap = " " if is_code and shown.endswith("`") else ""
        shown += f"{gap}`{piece}`" if is_code else _escaped(piece)
    # What would start a heading or a list.
    return re.sub(r"^(?:\d+(?=[.)](?: |$))|(?=[#+=-]))", r"\g<0>\\", shown)


def _escaped(piece: str) -> str:
    piece = _ACTIVE.sub(r"\\\g<0>", piece)
    return piece.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def table(header: Sequence[str], rows: Sequence[Sequence[object]], most: int, rest: str) -> str:
    """At most `most` rows, without the columns that are empty. `rest` says where the others are."""
    shown = rows[:most]
    used = [at for at in range(len(header)) if any(row[at] not in (None, "") for row in shown)]
    numeric = [all(isinstance(row[at], int | float | None) for row in shown) for at in used]
    lines = [
        _row(header[at] for at in used),
        _row("--:" if right else "---" for right in numeric),
        *(_row(_cell(row[at]) for at in used) for row in shown),
    ]
    return "\n".join(lines) + _more(len(rows) - most, rest)


def bullets(items: Sequence[str], most: int, rest: str) -> str:
    """The items are Markdown already."""
    return "\n".join(f"- {item}" for item in items[:most]) + _more(len(items) - most, rest)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(count: int | None) -> str | None:
    if count is None:
        return None
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count and count % (1 << shift) == 0:
            return f"{count >> shift} {unit}"
    return f"{count:,} B"


def ranks(numbers: Iterable[int], most: int = 12) -> str:
    """`0-3, 7`"""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    return ", ".join(parts[:most]) + (", ..." if len(parts) > most else "")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else text(value)


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _more(count: int, where: str) -> str:
    return f"\n\n{count:,} more in `{where}`." if count > 0 else ""
