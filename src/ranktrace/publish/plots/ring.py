"""Ranks on a circle, in the order in which they pass data on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ranktrace.publish.plots.canvas import HALF_WIDTH, TITLE_HEIGHT, Canvas, Drawing, Point
from ranktrace.publish.plots.colours import FAINT, INK, MUTED, PAPER

_RADIUS = 150
_CENTRE = (HALF_WIDTH / 2, TITLE_HEIGHT + 32 + _RADIUS)
_MOST_NAMED = 36
_MOST_HOSTS_NAMED = 12


@dataclass(frozen=True)
class Hop:
    """A rank, and its link to the next."""

    label: str
    host: str | None
    kind: str | None  # None where it is not known which rank follows
    tip: str


def ring(
    title: str, hops: Sequence[Hop], colours: Mapping[str, str], caption: Sequence[str]
) -> Drawing:
    canvas = Canvas(title, HALF_WIDTH)
    count = len(hops)
    named = count <= _MOST_NAMED

    def place(position: float, radius: float = _RADIUS) -> Point:
        angle = 2 * math.pi * position / count
        return _CENTRE[0] + radius * math.sin(angle), _CENTRE[1] - radius * math.cos(angle)

    kinds = Counter(hop.kind for hop in hops if hop.kind)
    links = [(at, hop.kind, hop.tip) for at, hop in enumerate(hops) if hop.kind]
    pieces = math.ceil(72 / count)
    # The rarest kind comes last and reaches furthest, so that one odd link in a thousand shows.
    order = {kind: at for at, (kind, _) in enumerate(kinds.most_common())}
    for at, kind, tip in sorted(links, key=lambda link: order[link[1]]):
        if named:
            arc = [place(at + piece / pieces) for piece in range(pieces + 1)]
            canvas.line(arc, colours[kind], stroke_width=5, tip=tip)
        else:
            reach = 6 + 5 * min(order[kind], 3)
            tick = [place(at + 0.5, _RADIUS - reach), place(at + 0.5, _RADIUS + reach)]
            width = max(2.0, 2 * math.pi * _RADIUS / count - 1)
            canvas.line(tick, colours[kind], stroke_width=width, tip=tip)

    starts = [at for at, hop in enumerate(hops) if hop.host and hop.host != hops[at - 1].host]
    if named:
        for at, hop in enumerate(hops):
            x, y = place(at)
            fill = FAINT if hop.host else PAPER
            canvas.circle(x, y, 13 if count <= 24 else 10, fill, stroke=MUTED, tip=hop.tip)
            canvas.text(x, y + 4, hop.label, "middle", font_size=11, tip=hop.tip)
    if named and len(starts) <= _MOST_HOSTS_NAMED:
        for at in starts:
            x, y = place(at, _RADIUS + 24)
            side = x - _CENTRE[0]
            anchor = "middle" if abs(side) < 40 else "start" if side > 0 else "end"
            canvas.note(x, y + 4, hops[at].host or "", anchor)
    for line, words in enumerate(caption):
        y = _CENTRE[1] + 18 * (line - len(caption) / 2) + 12
        canvas.text(_CENTRE[0], y, words, "middle", 240, fill=MUTED if line else INK)
    entries = [(kind, colours[kind]) for kind in order]
    return canvas.finish(canvas.legend(40, _CENTRE[1] + _RADIUS + 36, entries))
