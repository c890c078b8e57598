"""Telling by content that two files, or two reports in one file, hold the same rows.

Two captures never agree to the nanosecond on when many things started and how long they took.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

import polars as pl

_SAMPLED_ROWS = 64
_SHARE_THAT_MATCHES = 0.75


@dataclass(frozen=True)
class Holder:
    """A file or a report. Of two with as many rows, the richer has more columns filled."""

    richness: int
    resolution_ns: int = 1
    origin_ns: int | None = None
    rank: int | None = None

    def contradicts(self, other: Holder) -> bool:
        return any(
            None not in pair and pair[0] != pair[1]
            for pair in ((self.origin_ns, other.origin_ns), (self.rank, other.rank))
        )


def find_repeats(rows: pl.LazyFrame, holders: Mapping[str, Holder]) -> dict[str, str]:
    """For each holder that should go, the one that stays in its place.

    `rows` has `holder`, `start`, `duration`, `pid` and `name`. Where a holder knows its origin,
    `start` counts from there.
    """
    counts = dict(rows.group_by("holder").len().collect(engine="streaming").rows())
    holders = {name: holder for name, holder in holders.items() if name in counts}
    if all(first.contradicts(second) for first, second in permutations(holders.values(), 2)):
        return {}
    steps = {name: max(1, count // _SAMPLED_ROWS) for name, count in counts.items()}
    step = pl.col("holder").replace_strict(steps, return_dtype=pl.Int64)
    sample = (
        rows.with_row_index("row").filter(pl.col("row") % step == 0).collect(engine="streaming")
    )
    sampled = dict(sample["holder"].value_counts().rows())
    alike = set()
    for resolution in {holder.resolution_ns for holder in holders.values()}:
        for first, second, matched in _matches(rows, sample, holders, resolution).rows():
            coarser = max(holders[first].resolution_ns, holders[second].resolution_ns)
            if coarser == resolution and matched >= _SHARE_THAT_MATCHES * sampled[first]:
                alike.add(frozenset((first, second)))
    return _choose(alike, holders, counts)


def find_repeated_totals(
    totals: pl.DataFrame, holders: Mapping[str, Holder], launches: pl.DataFrame
) -> dict[str, str]:
    """The same for sums by kernel (`holder`, `calls`, `duration`). Those of `launches` win."""
    summed = set(launches["holder"])
    sums: dict[tuple[str, bool], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for is_launched, frame in ((False, totals), (True, launches)):
        for name, calls, duration in frame["holder", "calls", "duration"].rows():
            sums[name, is_launched][calls].append(duration)
    order = sorted(set(totals["holder"]), key=lambda name: (holders[name].resolution_ns, name))
    kept = [(name, True) for name in sorted(summed)]
    repeats = {}
    for name in order:
        for other in kept:
            own, theirs = holders[name], holders[other[0]]
            if not own.contradicts(theirs) and _sums_agree(
                sums[name, False], own.resolution_ns, sums[other], theirs.resolution_ns, other[1]
            ):
                repeats[name] = other[0]
                break
        else:
            kept.append((name, False))
    return repeats


def _sums_agree(
    own: Mapping[int, list[int]],
    own_resolution: int,
    theirs: Mapping[int, list[int]],
    their_resolution: int,
    of_launches: bool,
) -> bool:
    sums = [(calls, duration) for calls, durations in own.items() for duration in durations]
    agreeing = [
        duration
        for calls, duration in sums
        if any(
            abs(duration - other)
            <= own_resolution // 2 + their_resolution // 2 * (calls if of_launches else 1)
            for other in theirs.get(calls, ())
        )
    ]
    if not of_launches or max(own_resolution, their_resolution) > 1:
        return len(agreeing) == len(sums)
    # A report of launches lacks those whose call was not captured, which spoils some sums. Short
    # kernels that ran once can agree by chance, so the time that agrees counts too.
    total = sum(duration for _, duration in sums)
    return len(agreeing) >= len(sums) / 4 and sum(agreeing) >= total / 100


def _matches(
    rows: pl.LazyFrame, sample: pl.DataFrame, holders: Mapping[str, Holder], resolution: int
) -> pl.DataFrame:
    """For pairs of holders, how many sampled rows of the first the second has."""
    origins = {name: holder.origin_ns for name, holder in holders.items()}
    origin = pl.col("holder").replace_strict(origins, return_dtype=pl.Int64)
    # Reports made from a normalized export count from 1970 and do not know their origin.
    candidates = pl.concat([rows, rows.with_columns(pl.col("start") + origin)])
    rounded = (pl.col("start", "duration") + resolution // 2) // resolution
    # Options change how names are spelt, so they only count where times say too little.
    keys = ["start", "duration", *(["name"] if resolution > 1 else [])]
    return (
        candidates.with_columns(rounded)
        .join(sample.lazy().with_columns(rounded), on=keys, suffix="_sampled")
        .filter(
            pl.col("holder") != pl.col("holder_sampled"),
            (pl.col("pid") == pl.col("pid_sampled")).fill_null(value=True),
        )
        .group_by("holder_sampled", "holder")
        .agg(pl.col("row").n_unique())
        .collect(engine="streaming")
    )


def _choose(
    alike: set[frozenset[str]], holders: Mapping[str, Holder], counts: Mapping[str, int]
) -> dict[str, str]:
    def merit(name: str) -> tuple[int, int, int, str]:
        return -counts[name], holders[name].resolution_ns, -holders[name].richness, name

    kept: list[str] = []
    repeats = {}
    for name in sorted(holders, key=merit):
        for other in kept:
            if frozenset((name, other)) in alike and not holders[name].contradicts(holders[other]):
                repeats[name] = other
                break
        else:
            kept.append(name)
    return repeats
