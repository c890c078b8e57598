"""Rows of the `checks` table, and the wording that they share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby

Check = dict[str, str]

_MOST_LISTED = 4
_MOST_STRETCHES = 12


def passed(name: str, detail: str) -> Check:
    return {"check": name, "status": "pass", "detail": detail}


def failed(name: str, detail: str) -> Check:
    return {"check": name, "status": "fail", "detail": detail}


def not_available(name: str, reason: str) -> Check:
    return {"check": name, "status": "not_available", "detail": reason}


def listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return "; ".join(items[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")


def rank_list(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-2, 7`."""
    ordered = sorted(set(ranks))
    stretches = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        stretches.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    rest = f", ... ({len(ordered)} in all)" if len(stretches) > _MOST_STRETCHES else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(stretches[:_MOST_STRETCHES])}{rest}"
