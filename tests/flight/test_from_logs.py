"""Verdicts from a job's output alone."""

import pytest
from support.flight import analyse, verdicts

from ranktrace.diagnose.failures import find_failures


def read(folder, *logs):
    """Each log is a list of lines."""
    paths = [folder / f"node-{letter}.out" for letter, _ in zip("abcd", logs, strict=False)]
    for path, lines in zip(paths, logs, strict=True):
        path.write_text("".join(f"{line}\n" for line in lines))
    return analyse(folder, *paths)


def timed_out(rank, within, group=None, op="ALLREDUCE", seq=9, ms=5012):
    """Without a rank, as before torch labelled its lines. Without a group, as before 2.3."""
    start = ("" if rank is None else f"[rank{rank}]:") + "[E ProcessGroupNCCL.cpp:563] "
    lines = [
        f"{start}[Rank {within}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        f"{seq}, OpType={op}, NumelIn=8, NumelOut=8, Timeout(ms)=5000) ran for {ms} milliseconds"
    ]
    if group is not None:
        lines.append(
            f"{start}[PG {group} Rank {within}] Timeout at NCCL work: {seq}, last enqueued NCCL "
            f"work: {seq}, last completed NCCL work: {seq - 1}."
        )
    return lines


def report(*failures, host="birch"):
    """torchrun's, with the root cause first here."""
    entries = [
        [f"  host      : {host}", f"  rank      : {rank} (local_rank: {rank % 4})"]
        + [f"  exitcode  : {code} (pid: {700 + rank})"]
        for rank, code in failures
    ]
    return ["Failures:", *joined(entries[1:]), "Root Cause (first observed failure):", *entries[0]]


def joined(parts):
    return [line for part in parts for line in part]


NOBODY = [("hang", [])]
WATCHDOG_LOGS = {
    "default group": ([timed_out(None, n, 0) for n in (0, 1, 3)], [("hang", [2])]),
    "subgroup": ([timed_out(None, n, 1) for n in (0, 1, 3)], NOBODY),
    "subgroup that disagrees": (
        [timed_out(None, n, 1, "BROADCAST" if n == 2 else "ALLREDUCE") for n in range(4)],
        NOBODY,
    ),
    "subgroup named by one line": (
        [timed_out(None, 0, 1), timed_out(None, 1, seq=8), timed_out(None, 3, seq=8)],
        NOBODY,
    ),
    "subgroup of the first ranks": ([timed_out(n, n, 1) for n in (0, 1, 3)], [("hang", [2])]),
    "rank outside the subgroup": (
        [*(timed_out(n, n, 1) for n in range(3)), report((0, -6), (3, -15))],
        NOBODY,
    ),
    "one number in two groups": (
        [timed_out(0, 0, 1, "BROADCAST"), *(timed_out(n, n, 0) for n in (1, 2, 4))],
        [("hang", [3])],
    ),
    "two groups of one number": (
        [timed_out(0, 0, 1), timed_out(1, 1, 1), timed_out(6, 2, 1, "BROADCAST")],
        NOBODY,
    ),
    "two ranks of one number": (
        [timed_out(None, n, op="BROADCAST") for n in (0, 1, 3)]
        + [timed_out(None, n, ms=5020) for n in range(4)],
        NOBODY,
    ),
    "other ranks aborted": (
        [*(timed_out(None, n) for n in (0, 1, 3, 4, 5, 6)), report((7, -6))],
        NOBODY,
    ),
    "partner of the silent rank": (
        [timed_out(3, 1, 2, "_ALLGATHER_BASE", 70), *(timed_out(n, n, 0) for n in (0, 1, 4, 5))],
        [("hang", [2])],
    ),
    "subgroup that all entered": (
        [timed_out(n, n - 3, 2, "_ALLGATHER_BASE", 70) for n in (3, 4)]
        + [timed_out(n, n, 0) for n in range(3)],
        NOBODY,
    ),
    "receive from the silent rank": (
        [timed_out(0, 0, 0), timed_out(2, 2, 0, "RECV", 70)],
        [("hang", [1])],
    ),
}


@pytest.mark.parametrize("name", WATCHDOG_LOGS)
def test_a_rank_within_a_group_is_not_a_global_rank(tmp_path, name):
    parts, want = WATCHDOG_LOGS[name]
    assert verdicts(read(tmp_path, joined(parts))) == want


def test_ranks_that_are_only_assumed_to_be_global_are_named_with_low_confidence(tmp_path):
    (finding,) = find_failures(read(tmp_path, joined(timed_out(None, n) for n in (0, 1, 3))))
    assert (finding.ranks, finding.confidence) == ([2], "low")
    assert "default group" in finding.summary


def test_a_timeout_of_unknown_ranks_is_still_described(tmp_path):
    (finding,) = find_failures(read(tmp_path, timed_out(None, 1, 1)))
    assert (finding.operation, finding.waiting_ranks) == ("all_reduce", [])
