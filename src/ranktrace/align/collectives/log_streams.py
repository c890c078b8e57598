"""Finding which communicator in a process's log is which process group, and pairing their calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from ranktrace.align.collectives.by_order import (
    Alignment,
    align_torn_log,
    align_whole_log,
    only_place,
)
from ranktrace.align.collectives.by_time import Match
from ranktrace.align.collectives.rows import IS_P2P
from ranktrace.align.collectives.signatures import (
    ELEMENTS,
    UNKNOWN,
    Indices,
    Signatures,
    signatures,
)

_NO_ROW = -1
_CALLS_TO_TELL_APART = 4
# The line that is cut, and the one that cuts into it.
_LINES_PER_TEAR = 2
# Unless batched, sends and receives use communicators of their own, so they are one stream.
_P2P = "p2p"


@dataclass(frozen=True)
class _Stream:
    """One process's calls in one group or communicator. `rows` has holes for calls not seen."""

    rows: Indices
    signatures: Signatures
    nranks: int | None
    is_p2p: bool
    first: int | None  # how many calls came before these


def match_log(known: pl.DataFrame, lines: pl.DataFrame, condition: pl.DataFrame) -> list[Match]:
    # A batch has a line for each member, and NCCL sees nothing of Gloo.
    calls = known.filter(~pl.col("gloo"), pl.col("op").ne_missing("coalesced")).sort(
        "enqueued_ns", "start_ns", maintain_order=True
    )
    groups = _streams(calls, signatures(known), "group")
    communicators = _streams(lines.drop_nulls("stream"), signatures(lines), "stream")
    return [
        match
        for process, torn, from_start in condition.select("process", "torn", "from_start").rows()
        for match in _match_process(groups[process], communicators[process], from_start, torn)
    ]


def _streams(rows: pl.DataFrame, signed: Signatures, by: str) -> dict[int, list[_Stream]]:
    """Each process's streams, in the order of their first use."""
    grouped = rows.group_by(
        "process", pl.when(~IS_P2P).then(by), IS_P2P.alias(_P2P), maintain_order=True
    ).agg("row", "seq", pl.col("nranks").max(), pl.col("from_start").fill_null(False).all())
    streams = defaultdict(list)
    lines_of = np.ones(len(signed), np.int64)
    lines_of[rows["row"].to_numpy()] = rows["tensors"].fill_null(1).to_numpy()
    if (several := lines_of > 1).any():
        # A profiler gives such a call's total size, which none of its lines has.
        signed = signed.copy()
        signed[several, ELEMENTS] = UNKNOWN
    facts = grouped.select("process", _P2P, "nranks", "from_start").rows()
    for (process, is_p2p, nranks, from_start), members, seqs in zip(
        facts, grouped["row"], grouped["seq"], strict=True
    ):
        numbers = members.to_numpy().astype(np.int64)
        first = 0 if from_start else None
        if seqs.null_count() < len(seqs):
            numbers, first = _laid_out(numbers[seqs.is_not_null().to_numpy()], seqs.drop_nulls())
        lines = np.where(numbers == _NO_ROW, 1, lines_of[numbers])
        if (lines > 1).any():
            # Sequence numbers then do not tell how many lines came before.
            numbers, first = _with_holes(numbers, lines), None if first else first
        holes = (numbers == _NO_ROW)[:, None]
        stream_signatures = np.where(holes, UNKNOWN, signed[numbers])
        streams[process].append(
            _Stream(numbers, stream_signatures, None if is_p2p else nranks, is_p2p, first)
        )
    return streams


def _with_holes(rows: Indices, lines: Indices) -> Indices:
    """A call stands at the first of its lines."""
    spread = np.full(lines.sum(), _NO_ROW)
    spread[np.cumsum(lines) - lines] = rows
    return spread


def _laid_out(rows: Indices, seqs: pl.Series) -> tuple[Indices, int]:
    """Put each row at its sequence number. The members of a batch follow each other."""
    order = np.argsort(seqs.to_numpy(), kind="stable")
    numbers = seqs.to_numpy()[order]
    # A damaged number must not decide how much memory this takes.
    steps = np.clip(np.diff(numbers, prepend=numbers[0]), 1, max(16, 10**7 // len(rows)))
    places = np.cumsum(steps) - 1
    spread = np.full(places[-1] + 1, _NO_ROW)
    spread[places] = rows[order]
    return spread, max(int(numbers[0]) - 1, 0)


def _match_process(
    groups: Sequence[_Stream], communicators: Sequence[_Stream], from_start: bool, torn: int
) -> Iterator[Match]:
    def comparable(group: _Stream, lines: _Stream) -> bool:
        sizes = {group.nranks, lines.nranks} - {None}
        return group.is_p2p == lines.is_p2p and len(sizes) < 2

    candidates = [
        [number for number, lines in enumerate(communicators) if comparable(group, lines)]
        for group in groups
    ]
    fits: dict[tuple[int, int], Alignment] = {}
    for index, group in enumerate(groups):
        for number in candidates[index]:
            if alignment := _align(group, communicators[number], from_start, torn):
                fits[index, number] = alignment
    begin_together = from_start and all(group.first == 0 for group in groups)
    chosen = _choose(fits, candidates, begin_together)
    for index, number in chosen.items():
        yield _pairs(groups[index], communicators[number], fits[index, number])
    for index, group in enumerate(groups):
        free = [communicators[n] for n in candidates[index] if n not in chosen.values()]
        fits_none = all(pair[0] != index for pair in fits)
        if fits_none and from_start and not torn and len(free) == 1 and group.first == 0:
            yield Match(disputed=_plain_rows(group, np.arange(len(free[0].rows))))


def _align(group: _Stream, lines: _Stream, from_start: bool, torn: int) -> Alignment | None:
    first = group.first if from_start else None
    if first is not None and torn:
        return align_torn_log(group.signatures, lines.signatures, first, _LINES_PER_TEAR * torn)
    if first is None and not torn:
        everything = from_start and len(group.rows) == len(lines.rows) and group.first is None
        first = 0 if everything else only_place(group.signatures, lines.signatures)
    return None if first is None else align_whole_log(group.signatures, lines.signatures, first)


def _choose(
    fits: dict[tuple[int, int], Alignment], candidates: Sequence[list[int]], begin_together: bool
) -> dict[int, int]:
    """A communicator for each group. If both begin together, they are first used in one order."""
    chosen = {}
    for index, numbers in enumerate(candidates if begin_together else ()):
        peers = [other for other, theirs in enumerate(candidates) if theirs == numbers]
        if len(peers) == len(numbers) and (index, numbers[peers.index(index)]) in fits:
            chosen[index] = numbers[peers.index(index)]
    exact = [pair for pair, alignment in fits.items() if alignment.ends_together]
    for pairs in (exact, list(fits)):
        open_pairs = [(i, n) for i, n in pairs if i not in chosen and n not in chosen.values()]
        for index, number in open_pairs:
            rivals = sum(i == index or n == number for i, n in open_pairs) - 1
            telling = len(fits[index, number].calls) >= _CALLS_TO_TELL_APART
            if not rivals and (telling or len(candidates[index]) == 1):
                chosen[index] = number
    return chosen


def _pairs(group: _Stream, lines: _Stream, alignment: Alignment) -> Match:
    rows = group.rows[alignment.calls]
    seen = rows != _NO_ROW
    return Match(
        rows[seen],
        lines.rows[alignment.lines][seen],
        _plain_rows(group, alignment.contradicted),
    )


def _plain_rows(group: _Stream, places: Indices) -> Indices:
    """Of these, the calls that NCCL must log as one line of the same size."""
    places = places[places < (0 if group.is_p2p else len(group.rows))]
    result: Indices = group.rows[places[group.signatures[places, ELEMENTS] != UNKNOWN]]
    return result
