"""Whatever is dropped, shifted or cut off, a row stays unmatched before it is matched wrongly."""

import random
from collections import defaultdict

import pytest
from support import join
from support.join import MS, US

# The high seeds once gave a false match.
SEEDS = [*range(10), 39, 40, 64, 87, 113]


def window(rng, calls, rank):
    own = [call for call in calls if call.rank == rank]
    first = rng.choice([0, rng.randrange(len(own))])
    return own[first : rng.choice([len(own), rng.randrange(first, len(own) + 1)])]


def damaged(rng, calls, loss):
    return [c for rank in range(4) for c in window(rng, calls, rank) if rng.random() >= loss]


def on_one_host():
    """No clock is corrected then, so a row's times identify its call."""
    tables = join.job_tables()
    return {**tables, "processes": [{**row, "host": "alpha"} for row in tables["processes"]]}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_source_is_joined_to_a_call_that_is_not_its_own(tmp_path, seed):
    rng = random.Random(seed)
    calls = join.run_job(seed, steps=8, step=rng.choice([join.STEP, join.STEP, join.ONE_SIZE]))
    loss = rng.choice([0, 0.03, 0.2])
    shifts = [0, 0, 60 * US, -150 * US, 50 * MS, -50 * MS, rng.randrange(-9 * MS, 9 * MS)]
    trace_shift, ebpf_shift = rng.choice(shifts), rng.choice(shifts)
    head = rng.random() < 0.7
    logged = calls[0 if head else rng.randrange(40) :]
    lines = [call for call in logged if rng.random() >= loss / 4]
    saw = {
        "flight_recorder": damaged(rng, calls, 0),
        "torch_profiler": damaged(rng, calls, loss),
        "ebpf": damaged(rng, calls, loss),
        "nccl_log": lines[: rng.choice([None, rng.randrange(len(lines))])],
    }
    tells = rng.choice([(), ("dtype", "bytes"), ("dtype", "bytes", "group", "nranks")])

    rows = join.joined(
        tmp_path,
        on_one_host(),
        join.flight_recorder(saw["flight_recorder"]),
        join.trace(saw["torch_profiler"], lambda rank: trace_shift, tells=tells),
        join.ebpf(saw["ebpf"], lambda rank: ebpf_shift),
        join.nccl_log(saw["nccl_log"], torn=len(logged) - len(lines), head=head),
    ).get("collectives")

    for source, seen in saw.items():
        assert rows["sources"].str.contains(source).sum() == len(seen), f"{source} lost a call"
    seen_by = {source: set(seen) for source, seen in saw.items()}
    for row, call in join.truth_by_row(rows.to_dicts(), calls):
        for source in row["sources"].split("+"):
            assert call in seen_by[source], f"{source}: {row['join']}"
        assert row["start_ns"] in (None, call.start + trace_shift)
        assert row["algorithm"] in (None, call.algorithm)
        assert row["wait_ns"] in (None, call.wait)


@pytest.mark.parametrize("seed", SEEDS)
def test_ranks_without_sequence_numbers_share_a_call_only_if_it_is_the_same(tmp_path, seed):
    rng = random.Random(seed)
    calls = join.run_job(seed, steps=8, step=rng.choice([join.STEP, join.ONE_SIZE]))
    shift = rng.choice([0, 50 * MS, -50 * MS, rng.randrange(-9 * MS, 9 * MS)])
    tells = rng.choice([(), ("dtype", "bytes"), ("dtype", "bytes", "group", "nranks", "peer")])
    seen = damaged(rng, calls, rng.choice([0, 0, 0.03]))

    rows = join.joined(
        tmp_path,
        join.job_tables(hosts=rng.random() < 0.5),
        join.trace(seen, lambda rank: shift * (rank >= 2), tells=tells),
    ).get("collectives")

    assert rows["duration_ns"].to_list() == [call.end - call.start for call in seen]
    numbers = defaultdict(set)
    for row, call in zip(rows.to_dicts(), seen, strict=True):
        numbers[row["call"]].add(call.number)
        assert row["wait_ns"] is None or abs(row["wait_ns"] - call.wait) < 10 * US
    assert all(len(found) == 1 for key, found in numbers.items() if key is not None)
