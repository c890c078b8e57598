"""The one place where SVG markup is made, and so the one place that escapes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from ranktrace.publish.plots.colours import INK, MUTED, PAPER

FULL_WIDTH = 1000
HALF_WIDTH = 490
TITLE_HEIGHT = 30

_LONGEST_TIP = 400
_LEGEND_LINE = 18
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

Point = tuple[float, float]


@dataclass(frozen=True)
class Drawing:
    title: str
    width: int
    markup: str  # to stand inside HTML

    def as_file(self) -> str:
        return self.markup.replace("<svg ", '<svg xmlns="http://www.w3.org/2000/svg" ', 1) + "\n"


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: max(1, most - 1)] + "…"


def width_of(text: str) -> float:
    """An estimate, for a wide sans-serif font at the usual size."""
    return 6.7 * len(text) + 1.6 * sum(map(str.isupper, text))


def room_for(labels: Iterable[str], most: float) -> float:
    return min(most, max(map(width_of, labels), default=0) + 14)


class Canvas:
    """Keywords become attributes, with a dash for each underscore. `tip` is a tooltip."""

    def __init__(self, title: str, width: int = FULL_WIDTH) -> None:
        self.title, self.width = title, width
        self._parts: list[str] = []
        self.text(0, 16, title, room=width / 1.2, font_size=14, font_weight=600)

    def rect(
        self, x: float, y: float, width: float, height: float, fill: str, **more: object
    ) -> None:
        self._add("rect", "", x=x, y=y, width=width, height=height, fill=fill, **more)

    def circle(self, x: float, y: float, radius: float, fill: str, **more: object) -> None:
        self._add("circle", "", cx=x, cy=y, r=radius, fill=fill, **more)

    def line(self, points: Sequence[Point], stroke: str, **more: object) -> None:
        self._add("polyline", "", points=_points(points), fill="none", stroke=stroke, **more)

    def polygon(self, points: Sequence[Point], fill: str, **more: object) -> None:
        self._add("polygon", "", points=_points(points), fill=fill, **more)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        anchor: str | None = None,
        room: float = FULL_WIDTH,
        **more: object,
    ) -> None:
        """What does not fit in `room` is cut, and given whole as a tooltip."""
        if (needed := width_of(text)) > room:
            more.setdefault("tip", text)
            text = shorten(text, int(len(text) * room / needed))
        self._add("text", _escaped(text), x=x, y=y, text_anchor=anchor, **more)

    def note(self, x: float, y: float, text: str, anchor: str | None = None) -> None:
        self.text(x, y, text, anchor, fill=MUTED, font_size=11)

    def legend(self, left: float, top: float, entries: Iterable[tuple[str, str]]) -> float:
        """Labels with their colours, in as many lines as they need. Returns where it ends."""
        x, y = left, top
        for label, colour in entries:
            needed = min(width_of(label) + 28, self.width - left)
            if x > left and x + needed > self.width:
                x, y = left, y + _LEGEND_LINE
            self.rect(x, y + 3, 10, 10, colour, rx=2)
            self.text(x + 14, y + 12, label, room=self.width - left - 14)
            x += needed
        return y + _LEGEND_LINE if x > left else top

    def finish(self, height: float) -> Drawing:
        # The margin and the paper are for a file that is shown on a dark page.
        width, height = self.width + 16, round(height) + 16
        head = (
            f'<svg viewBox="-8 -8 {width} {height}" width="{width}" height="{height}" role="img" '
            f'aria-label="{_escaped(self.title)}" font-size="12" fill="{INK}" '
            'font-family="system-ui, Helvetica, Arial, sans-serif">\n'
            f'<rect x="-8" y="-8" width="{width}" height="{height}" fill="{PAPER}"/>'
        )
        return Drawing(self.title, self.width, "\n".join([head, *self._parts, "</svg>"]))

    def _add(self, tag: str, content: str, /, tip: object = None, **attributes: object) -> None:
        if tip:
            content += f"<title>{_escaped(shorten(str(tip), _LONGEST_TIP))}</title>"
        listed = "".join(
            f' {name.replace("_", "-")}="{_value(value)}"'
            for name, value in attributes.items()
            if value is not None
        )
        self._parts.append(f"<{tag}{listed}>{content}</{tag}>" if content else f"<{tag}{listed}/>")


def _value(value: object) -> str:
    return f"{round(value, 1):g}" if isinstance(value, int | float) else escape(str(value))


def _points(points: Sequence[Point]) -> str:
    return " ".join(f"{_value(x)},{_value(y)}" for x, y in points)


def _escaped(text: str) -> str:
    return escape(_NOT_IN_XML.sub("\ufffd", text))
