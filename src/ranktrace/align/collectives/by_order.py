"""Matching calls to NCCL log lines, which have no times, by their order and signatures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ranktrace.align.collectives.signatures import UNKNOWN, Flags, Indices, Signatures, agree

_LONGEST_GAP = 64
_CALLS_TO_CONFIRM = 12
_FEWEST_AFTER_A_GAP = 4
_MOST_PLACES = 256
_SHARE_TO_TRUST = 0.5


@dataclass(frozen=True)
class Alignment:
    calls: Indices
    lines: Indices
    contradicted: Indices  # calls at whose place the log has something else
    ends_together: bool


def align_in_order(
    calls: Signatures, lines: Signatures, first_line: int | None, torn: bool
) -> Alignment | None:
    """None if these are not the same calls, or if their place in the log is open to doubt.

    `first_line` is where the first call stands in a log without gaps, if that is known. Equal
    lines around a gap stay unmatched, since any one of them could be the one that is missing.
    """
    start = _only_place(calls, lines) if first_line is None else first_line
    if start is None or (start >= len(lines) and not torn):
        return None
    call, line = (0, start) if start < len(lines) else (0, len(lines))
    if torn and first_line and _agreeing(calls, lines, call, line) < _CALLS_TO_CONFIRM:
        # Lines lost earlier have moved the first call forward, by an unknown number.
        place = _only_place(calls, lines)
        line = line if place is None else place
    start = line
    stretches: list[tuple[int, int, int]] = []
    contradicted = []
    confirmed = 0
    while call < len(calls) and line < len(lines):
        length = _agreeing(calls, lines, call, line)
        confirmed += length
        at_end = call + length == len(calls) or line + length == len(lines)
        skip = None if at_end else _resume(calls, lines, call + length, line + length)
        sure = length
        if skip and skip[0] != skip[1]:
            moved = calls[call + skip[0] :][:length], lines[line + skip[1] :][:length]
            sure -= _trailing(agree(*moved))
        elif not at_end and not skip:
            sure = 0 if torn else length
        if not stretches or length >= _FEWEST_AFTER_A_GAP:
            stretches.append((call, line, sure))
        call, line = call + length, line + length
        if not at_end and (not skip or skip[0]):
            contradicted.append(call)
        if not skip:
            break
        call, line = call + skip[0], line + skip[1]
    overlap = min(len(calls), len(lines) - start)
    if not confirmed or confirmed < _SHARE_TO_TRUST * overlap:
        return None
    left = np.concatenate([np.arange(first, first + n) for first, _, n in stretches])
    right = np.concatenate([np.arange(first, first + n) for _, first, n in stretches])
    if torn and (spare := len(calls) - call) and line == len(lines):
        # The log may have ended early, or lost that many lines from among equal ones.
        sure = len(left) - _trailing(agree(calls[left + spare], lines[right]))
        left, right = left[:sure], right[:sure]
    ends_together = call == len(calls) and line == len(lines)
    return Alignment(left, right, np.array(contradicted, np.int64), ends_together)


def _agreeing(calls: Signatures, lines: Signatures, call: int, line: int) -> int:
    """How many agree from here on. Looks ahead in growing steps: a log can have many gaps."""
    most = min(len(calls) - call, len(lines) - line)
    done, step = 0, 64
    while done < most:
        step = min(step * 4, most - done)
        fits = agree(calls[call + done :][:step], lines[line + done :][:step])
        if not fits.all():
            return done + int(fits.argmin())
        done += step
    return max(most, 0)


def _trailing(fits: Flags) -> int:
    return len(fits) if fits.all() else int(fits[::-1].argmin())


def _resume(calls: Signatures, lines: Signatures, call: int, line: int) -> tuple[int, int] | None:
    """The fewest calls and lines to skip after which the two agree again."""
    gaps = np.arange(1, _LONGEST_GAP + 1)
    skips = np.stack([np.outer(gaps, [1, 0]), np.outer(gaps, [0, 1])], axis=1).reshape(-1, 2)
    skips = np.insert(skips, 2, [1, 1], axis=0)
    ahead = np.arange(_CALLS_TO_CONFIRM)
    left, right = call + skips[:, :1] + ahead, line + skips[:, 1:] + ahead
    exists = (left < len(calls)) & (right < len(lines))
    fits = agree(calls[np.minimum(left, len(calls) - 1)], lines[np.minimum(right, len(lines) - 1)])
    # Near the end there is less to confirm by, so both must then end together.
    together = len(calls) - left[:, 0] == len(lines) - right[:, 0]
    enough = (exists.sum(axis=1) >= _FEWEST_AFTER_A_GAP) | (together & (left[:, 0] <= len(calls)))
    good = (fits | ~exists).all(axis=1) & enough
    if not good.any():
        return None
    skip_calls, skip_lines = skips[good.argmax()]
    return int(skip_calls), int(skip_lines)


def _only_place(calls: Signatures, lines: Signatures) -> int | None:
    """Where in the log all the calls stand, if there is one such place."""
    places = np.arange(len(lines) - len(calls) + 1)
    telling = np.flatnonzero((calls != UNKNOWN).any(axis=1))
    _, distinct = np.unique(calls[telling], axis=0, return_index=True)
    for call in (*telling[distinct][:_CALLS_TO_CONFIRM], *telling[:_CALLS_TO_CONFIRM]):
        places = places[agree(calls[call], lines[places + call])]
    if len(places) > _MOST_PLACES:
        return None
    whole = [place for place in map(int, places) if _agreeing(calls, lines, 0, place) == len(calls)]
    return whole[0] if len(whole) == 1 else None
