"""Whether two sets of launches differ by more than launches of one config do.

Times are taken as logarithms, so that a change is a ratio and an interval is symmetric.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

ERROR_RATE = 0.05  # shared out among the rows wherever a verdict hangs on any one of them
MOST_REPEATS = 1000
REPEATS_TO_START_WITH = 5

# Rounded figures can be equal in every launch, which does not make them exact.
_LEAST_VARIANCE = 0.001**2
_FEWEST_TO_SPARE_ONE = 4
# The spread is taken without the launches under suspicion, which makes it about a third too small.
_WILD_SPREADS = 7.0
_LEAST_WILD = math.log(1.1)
_FOUR_IN_FIVE = 0.8416  # the normal quantile for that chance of settling a question


@dataclass(frozen=True)
class Sample:
    logs: tuple[float, ...]
    wild: int = 0  # launches left out

    @property
    def centre(self) -> float:
        return fmean(self.logs)

    @property
    def time(self) -> float:
        return float(f"{math.exp(self.centre):.6g}")

    @property
    def variance(self) -> float | None:
        return max(variance(self.logs), _LEAST_VARIANCE) if len(self.logs) > 1 else None


def samples(*times: Sequence[float]) -> list[Sample]:
    """Each without its farthest launch, where that lies far outside everyone's spread."""
    logs = [sorted(map(math.log, side)) for side in times]
    cores = [_without_farthest(side) for side in logs]
    freedom = sum(len(core) - 1 for core in cores)
    pooled = sum(variance(c) * (len(c) - 1) for c in cores if len(c) > 1) / max(freedom, 1)
    tamed = []
    for side, core in zip(logs, cores, strict=True):
        is_wild = len(core) < len(side) and max(abs(x - fmean(core)) for x in side) > max(
            _WILD_SPREADS * math.sqrt(max(pooled, variance(core))), _LEAST_WILD
        )
        tamed.append(Sample(tuple(core), 1) if is_wild else Sample(tuple(side)))
    return tamed


def _without_farthest(ordered: list[float]) -> list[float]:
    if len(ordered) < _FEWEST_TO_SPARE_ONE:
        return ordered
    middle = median(ordered)
    return ordered[1:] if middle - ordered[0] > ordered[-1] - middle else ordered[:-1]


@dataclass(frozen=True)
class Change:
    """From `base` to `new`, with Welch's interval. It misses the truth at `error_rate`."""

    base: Sample
    new: Sample
    error_rate: float

    @classmethod
    def between(cls, base: Sequence[float], new: Sequence[float], error_rate: float) -> Change:
        before, after = samples(base, new)
        return cls(before, after, error_rate)

    @property
    def size(self) -> float:
        return self.new.centre - self.base.centre

    @property
    def note(self) -> str | None:
        wild = self.base.wild + self.new.wild
        return f"without {wild} wild launch{'es' * (wild > 1)}" if wild else None

    def interval(self) -> tuple[float, float] | None:
        if self.base.variance is None or self.new.variance is None:
            return None
        # A launch may only have seemed wild because the others lay close together by chance.
        sides = [
            ((side.variance or 0.0) / len(side.logs), len(side.logs) - 1 - side.wild)
            for side in (self.base, self.new)
        ]
        margin = _margin(sides, self.error_rate)
        return self.size - margin, self.size + margin

    def percentages(self) -> tuple[float, float | None, float | None]:
        """The change and its bounds."""
        if interval := self.interval():
            return _percent(self.size), _percent(interval[0]), _percent(interval[1])
        return _percent(self.size), None, None

    def repeats_to_resolve(self, gap: float) -> int | None:
        """Launches a side that would probably narrow the margin to `gap`; None if too many."""
        known = [side.variance for side in (self.base, self.new) if side.variance is not None]
        fewest = 1 + min(len(side.logs) + side.wild for side in (self.base, self.new))
        if not known:
            return REPEATS_TO_START_WITH

        def suffices(repeats: int) -> bool:
            sides = [(spread / repeats, repeats - 1) for spread in (known[0], known[-1])]
            return _margin(sides, self.error_rate, _FOUR_IN_FIVE) <= gap

        repeats = fewest + bisect_left(range(fewest, MOST_REPEATS + 1), True, key=suffices)
        return repeats if repeats <= MOST_REPEATS else None


def judge(change: Change, threshold_pct: float) -> tuple[str, int | None]:
    """The verdict on a time and, if it is inconclusive, the repeats that would settle it."""
    threshold = math.log1p(threshold_pct / 100)
    size = abs(change.size)
    if interval := change.interval():
        low, high = interval
        if size > threshold and (low > 0 or high < 0):
            return ("worse" if low > 0 else "better"), None
        if -threshold <= low and high <= threshold:
            return "same", None
    return "inconclusive", change.repeats_to_resolve(size if size > threshold else threshold - size)


def _margin(sides: Sequence[tuple[float, int]], error_rate: float, reserve: float = 0.0) -> float:
    """`sides` are squared standard errors with their degrees of freedom."""
    from scipy.special import stdtrit

    squared_error = sum(error for error, _ in sides)
    freedom = squared_error**2 / sum(error**2 / own for error, own in sides)
    return (reserve - float(stdtrit(freedom, error_rate / 2))) * math.sqrt(squared_error)


def _percent(log_ratio: float) -> float:
    # Two launches a side among many rows can give a bound beyond any float.
    return round(100 * math.expm1(min(log_ratio, 20.0)), 3) + 0.0
