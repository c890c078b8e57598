"""What a section is made of. All text in a block is plain: the page escapes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ranktrace.publish.plots.canvas import Drawing, shorten
from ranktrace.publish.plots.scales import number
from ranktrace.publish.published import Published

_LONGEST_CELL = 500


@dataclass(frozen=True)
class Note:
    kind: ClassVar[str] = "note"
    text: str


@dataclass(frozen=True)
class Heading:
    kind: ClassVar[str] = "heading"
    text: str


@dataclass(frozen=True)
class Figure:
    """With a `file`, the picture also goes to plots/<file>.svg and into summary.md."""

    kind: ClassVar[str] = "figure"
    drawing: Drawing
    takeaway: str = ""  # what it shows, for a reader who cannot see it
    file: str | None = None


@dataclass(frozen=True)
class Status:
    text: str
    tone: str  # good, bad or open


@dataclass(frozen=True)
class Grid:
    kind: ClassVar[str] = "grid"
    title: str | None
    columns: list[tuple[str, bool]]  # each name, and whether it holds numbers
    rows: list[list[str | Status]]
    left_out: int
    file: str | None
    anchor: str | None


Block = Note | Heading | Figure | Grid
Section = Callable[[Published], Iterator[Block]]


def grid(
    header: Sequence[str],
    rows: Sequence[Sequence[object]],
    *,
    title: str | None = None,
    file: str | None = None,
    most: int = 40,
    anchor: str | None = None,
    exact: bool = False,
) -> Grid:
    """Without its empty columns. `exact` spells values as the table's file does."""
    shown = rows[:most]
    used = [at for at in range(len(header)) if any(row[at] not in (None, "") for row in shown)]
    columns = [
        (header[at], all(type(row[at]) in (int, float, type(None)) for row in shown)) for at in used
    ]
    cells = [[_cell(row[at], exact) for at in used] for row in shown]
    return Grid(title, columns, cells, len(rows) - len(shown), file, anchor)


def _cell(value: object, exact: bool) -> str | Status:
    if value is None:
        return ""
    if isinstance(value, Status):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and not exact:
        return number(value)
    return shorten(str(value), _LONGEST_CELL)
