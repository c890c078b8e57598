"""Matching two sources' calls of one process by when they were issued.

A pair is an anchor when each is the only fitting call at the other's time. Order fills in between
anchors. The outcome stands only if most calls in the stretch that both sources cover found a
partner at the right time, which a source on a wrong clock does not achieve.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from ranktrace.align.collectives.signatures import (
    OP,
    Flags,
    Indices,
    Signatures,
    agree,
    could_be_in,
    signatures,
)

_EXCHANGES = ["send", "recv", "send_recv", "all_to_all", "gather", "scatter", "coalesced"]
# Profilers read the CPU's cycle counter and convert it to wall time afterwards.
_CLOCK_SLACK_NS = 10_000
_LARGEST_CLOCK_ERROR_NS = 2_000_000
_CALLS_TO_FIT_A_CLOCK = 6
_MOST_CANDIDATES = 16
_SHARE_TO_TRUST = 0.8
_PAIRS_TO_TRUST = 10
_PAIRS_SPENT_ON_FITTING = 2
_CHANCE_TO_ACCEPT = 1e-3


def _no_indices() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Timed:
    """Calls in the order of `at`. The other times are as in `rows.SCHEMA`."""

    row: Indices
    signature: Signatures
    exchange: Flags
    gloo: Flags
    queues: Flags
    at: Indices
    earliest: Indices
    likely: Indices
    latest: Indices

    @classmethod
    def of(cls, rows: pl.DataFrame) -> Timed:
        times = ("enqueued_ns", "earliest_ns", "likely_ns", "latest_ns")
        numbers = rows["row"].to_numpy().astype(np.int64)
        flags = rows.select(
            pl.col("op").is_in(_EXCHANGES).fill_null(False),
            "gloo",
            queues=pl.col("gloo") & (pl.col("earliest_ns") < pl.col("enqueued_ns")),
        )
        columns = (*flags, *rows.select(times))
        return cls(numbers, signatures(rows), *(column.to_numpy() for column in columns))

    def __getitem__(self, which: Indices | Flags) -> Timed:
        return Timed(*(values[which] for values in vars(self).values()))

    def __len__(self) -> int:
        return len(self.row)

    def shifted(self, by: int) -> Timed:
        times = ("at", "earliest", "likely", "latest")
        return replace(self, **{name: getattr(self, name) + by for name in times})


@dataclass(frozen=True)
class Match:
    """Row numbers: `known[i]` and `new[i]` are one call."""

    known: Indices = field(default_factory=_no_indices)
    new: Indices = field(default_factory=_no_indices)
    disputed: Indices = field(default_factory=_no_indices)  # known calls that the new source denies


def match_by_time(known: Timed, new: Timed, clock_tested: bool) -> list[Match]:
    """Sources split exchanges into calls in different ways, so those go by the others' clock."""
    plain, exchanges = (
        _comparable(known[known.exchange == kind], new[new.exchange == kind])
        for kind in (False, True)
    )
    judged = plain or exchanges
    if not judged:
        return []
    error, match = 0, _try(*judged, spent=None if clock_tested else 0)
    if not match and (error := _clock_error(*judged)):
        match = _try(judged[0], judged[1].shifted(-error), spent=_PAIRS_SPENT_ON_FITTING)
    if match and plain and exchanges:
        others = _try(exchanges[0], exchanges[1].shifted(-error), spent=None)
        return [match, Match(others.known, others.new)] if others else [match]
    if match:
        return [match if plain else Match(match.known, match.new)]
    shared = _within(*judged)
    if plain and min(shared.sum(), _within(judged[1], judged[0]).sum()) >= _PAIRS_TO_TRUST:
        return [Match(disputed=judged[0].row[shared])]
    return []


def _comparable(known: Timed, new: Timed) -> tuple[Timed, Timed] | None:
    known, new = (
        known[could_be_in(known.signature, new.signature)],
        new[could_be_in(new.signature, known.signature)],
    )
    return (known, new) if len(known) and len(new) else None


def _beyond_chance(known: Timed, new: Timed, hits: int) -> bool:
    if hits >= _PAIRS_TO_TRUST or hits == len(known) == len(new):
        return True
    # A call that queues can begin at any time after it was issued: there is no clock to test.
    if new.queues.any() or known.queues.any():
        return hits == min(len(known), len(new))
    width = sum(np.mean(calls.latest - calls.earliest) for calls in (known, new))
    longer = max(known, new, key=len)
    pace = max(float(np.median(np.diff(longer.at))), 1) if len(longer) > 1 else np.inf
    return bool(hits > 1 and ((width + 2 * _CLOCK_SLACK_NS) / pace) ** hits < _CHANCE_TO_ACCEPT)


def _try(known: Timed, new: Timed, spent: int | None) -> Match | None:
    """`spent` pairs are no evidence for the clock. None if the clock has been tested already."""
    near_known, near_new = _overlapping(known, new)
    fits = agree(known.signature[near_known], new.signature[near_new])
    left, right = _fill(known, new, *_one_to_one(near_known[fits], near_new[fits]))
    if spent is not None:
        on_time = int(_possible(known[left], new[right]).sum())
        expected = min(_within(known, new).sum(), _within(new, known).sum())
        if on_time < _SHARE_TO_TRUST * expected or not _beyond_chance(known, new, on_time - spent):
            return None
    near_known, near_new = _one_to_one(near_known, near_new)
    denied = known.signature[near_known, OP] == new.signature[near_new, OP]
    denied &= ~np.isin(near_known, left) & ~np.isin(near_new, right)
    denied &= ~agree(known.signature[near_known], new.signature[near_new])
    return Match(known.row[left], new.row[right], known.row[near_known[denied]])


def _overlapping(known: Timed, new: Timed) -> tuple[Indices, Indices]:
    """All pairs whose likely times overlap, in the order of `new`."""
    ends = np.maximum.accumulate(known.latest)
    starts = np.minimum.accumulate(known.likely[::-1])[::-1]
    first = np.searchsorted(ends, new.likely - _CLOCK_SLACK_NS)
    counts = np.searchsorted(starts, new.latest + _CLOCK_SLACK_NS, "right") - first
    counts[(counts < 0) | (counts > _MOST_CANDIDATES)] = 0
    right = np.repeat(np.arange(len(new)), counts)
    left = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(len(right))
    begin = np.maximum(known.likely[left], new.likely[right])
    overlap = begin <= np.minimum(known.latest[left], new.latest[right]) + _CLOCK_SLACK_NS
    return left[overlap], right[overlap]


def _one_to_one(left: Indices, right: Indices) -> tuple[Indices, Indices]:
    alone = (np.bincount(left)[left] == 1) & (np.bincount(right)[right] == 1)
    return left[alone], right[alone]


def _fill(known: Timed, new: Timed, left: Indices, right: Indices) -> tuple[Indices, Indices]:
    """Add the calls between anchors that have equally many calls between them in both sources."""
    if not len(left):
        return left, right
    lags = left - right
    every = np.arange(len(new))
    before = np.maximum(np.searchsorted(right, every, "right") - 1, 0)
    after = np.minimum(np.searchsorted(right, every), len(right) - 1)
    partner = every + lags[before]
    usable = (lags[before] == lags[after]) & (partner >= 0) & (partner < len(known))
    every, partner = every[usable], partner[usable]
    fits = agree(known.signature[partner], new.signature[every])
    # A thread can be held up between the two observations, but not until after its next call.
    seen_first = (new.gloo & ~new.queues)[every]
    held_up = np.where(
        seen_first,
        _adjacent(new, every, known, partner),
        _adjacent(known, partner, new, every) & (every > right[0]) & (every < right[-1]),
    )
    fits &= _possible(known[partner], new[every]) | held_up
    return _one_to_one(partner[fits], every[fits])


def _adjacent(early: Timed, first: Indices, late: Timed, second: Indices) -> Flags:
    """Whether nothing of either source comes between `early[first]` and `late[second]`."""
    last_before = np.searchsorted(early.at, late.at[second]) - 1
    result: Flags = (last_before == first) & (np.searchsorted(late.at, early.at[first]) == second)
    return result


def _possible(known: Timed, new: Timed) -> Flags:
    begin = np.maximum(known.earliest, new.earliest)
    result: Flags = begin <= np.minimum(known.latest, new.latest) + _CLOCK_SLACK_NS
    return result


def _within(calls: Timed, other: Timed) -> Flags:
    result: Flags = (calls.latest >= other.likely.min()) & (calls.likely <= other.latest.max())
    return result


def _clock_error(known: Timed, new: Timed) -> int:
    """How far the new source's clock is ahead, if it is a little off, else 0."""
    middle = new.likely + (new.latest - new.likely) // 2
    middle = middle[(new.at > known.at[0] - _LARGEST_CLOCK_ERROR_NS)]
    middle = middle[middle < known.at[-1] + _LARGEST_CLOCK_ERROR_NS]
    if min(len(middle), len(known)) < _CALLS_TO_FIT_A_CLOCK:
        return 0
    after = np.clip(np.searchsorted(known.at, middle), 1, len(known) - 1)
    ahead, behind = middle - known.at[after - 1], middle - known.at[after]
    error = int(np.median(np.where(np.abs(ahead) < np.abs(behind), ahead, behind)))
    # Near half the time between calls, the nearest call is as likely to be a neighbour.
    limit = min(_LARGEST_CLOCK_ERROR_NS, np.median(np.diff(known.at)) / 4)
    return error if abs(error) <= limit else 0
