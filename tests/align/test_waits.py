"""Waits, and the clocks that they rest on."""

import gzip
import json
from dataclasses import replace

import polars as pl
import pytest
from support import join
from support.join import LATE_RANK, MS, US

CALLS = sorted(join.run_job(), key=lambda call: (call.rank, call.issued))
COLLECTIVES = [call for call in CALLS if call.peer is None]
JOB = join.job_tables()
SPLIT = ("rank", "call", "wait_ns", "transfer_ns", "late_rank")


def beta_ahead(rank):
    return 50 * MS * (join.HOSTS[rank] == "beta")


def assert_true_waits(rows, calls, within_ns):
    assert rows["wait_ns"].to_list() == pytest.approx([c.wait for c in calls], abs=within_ns)


def late_ranks(rows):
    return set(rows.filter(op="all_reduce", nranks=4)["late_rank"])


@pytest.mark.parametrize("numbered", [(), ("seq",)])
def test_a_host_50_ms_ahead_changes_no_wait_and_no_late_rank(tmp_path, numbered):
    tells = ("group", "nranks", *numbered)
    plain = join.joined(tmp_path / "a", JOB, join.trace(COLLECTIVES, tells=tells))
    shifted = join.joined(tmp_path / "b", JOB, join.trace(COLLECTIVES, beta_ahead, tells=tells))

    rows = shifted.get("collectives")
    assert rows.equals(plain.get("collectives"))
    assert_true_waits(rows, COLLECTIVES, 2 * US)
    assert late_ranks(rows) == {LATE_RANK}
    alpha, beta = shifted.get("clocks").to_dicts()
    assert (alpha["host"], alpha["offset_ns"], alpha["method"]) == ("alpha", 0, "reference")
    assert (beta["host"], beta["method"]) == ("beta", "collective_ends")
    assert abs(beta["offset_ns"] - 50 * MS) <= beta["uncertainty_ns"] < 5 * US


def test_the_real_eight_rank_step_with_half_its_ranks_50_ms_ahead(tmp_path, corpus):
    folder = corpus / "kineto/dlrm-8rank-v100-2023"
    (tmp_path / "shifted").mkdir()
    for path in folder.iterdir():
        trace = json.loads(gzip.decompress(path.read_bytes()))
        for event in trace["traceEvents"] if trace["distributedInfo"]["rank"] >= 4 else ():
            event["ts"] += 50_000
        (tmp_path / "shifted" / path.stem).write_text(json.dumps(trace))

    plain = join.aligned_files(tmp_path / "a", folder)
    shifted = join.aligned_files(tmp_path / "b", tmp_path / "shifted")

    rows = plain.get("collectives")
    assert shifted.get("collectives").select(SPLIT).equals(rows.select(SPLIT))
    assert rows.group_by("call").len()["len"].to_list() == [8] * 8
    first = rows.filter(call=0)
    assert first["late_rank"][0] == first.sort("duration_ns")["rank"][0]
    assert first["transfer_ns"].max() < 20 * US < first["wait_ns"].max()
    offsets = shifted.get("clocks")["offset_ns"].to_list()
    assert offsets == pytest.approx([0] * 4 + [50 * MS] * 4, abs=5 * US)


def test_a_real_merged_trace_whose_broadcast_root_leaves_early(tmp_path, corpus):
    path = corpus / "kineto/rocm-4rank-merged/merged_nccl_only.json.gz"
    rows = join.aligned_files(tmp_path, path).get("collectives")

    assert rows.group_by("call").len()["len"].to_list() == [4] * 21
    assert rows.select(pl.col("wait_ns").is_between(0, pl.col("duration_ns")).all()).item()
    first = rows.filter(call=0)
    assert (first["op"][0], first["wait_ns"][0]) == ("broadcast", 0)


def test_ranks_of_unknown_hosts_each_get_a_clock_even_through_a_third_rank(tmp_path):
    """Ranks 0 and 3 share no group here."""
    calls = [call for call in COLLECTIVES if call.group != "0"]
    trace = join.trace(calls, lambda rank: rank * 7 * MS, tells=("group", "seq"))

    tables = join.joined(tmp_path, join.job_tables(hosts=False), trace)

    clocks = tables.get("clocks")
    assert clocks["rank"].to_list() == [0, 1, 2, 3]
    assert clocks["offset_ns"].to_list() == pytest.approx([0, 7 * MS, 14 * MS, 21 * MS], abs=4 * US)
    assert_true_waits(tables.get("collectives"), calls, 6 * US)


def test_on_a_gpu_a_rank_arrives_when_its_kernel_starts(tmp_path):
    views = join.flight_recorder(COLLECTIVES), join.trace(COLLECTIVES)
    rows = join.joined(tmp_path, JOB, *views).get("collectives")
    assert_true_waits(rows, COLLECTIVES, 2 * US)
    assert set(rows["timed_by"]) == {"torch_profiler"}


def test_with_a_rank_missing_only_groups_without_it_have_waits(tmp_path):
    trace = join.trace([call for call in COLLECTIVES if call.rank != 3], tells=("group", "seq"))
    rows = join.joined(tmp_path, JOB, trace).get("collectives")
    assert dict(rows.select("group", pl.col("wait_ns").is_not_null()).unique().rows()) == {
        **dict.fromkeys("13", True),
        **dict.fromkeys("024", False),
    }
    assert rows.filter(group="0")["call"].is_not_null().all()


def test_gpu_durations_give_waits_without_any_clock(tmp_path):
    calls = [call for call in COLLECTIVES if call.op != "broadcast"]
    dumps = join.flight_recorder(calls, beta_ahead, timing=True)
    rows = join.joined(tmp_path, JOB, dumps).get("collectives")
    assert_true_waits(rows, calls, 2 * US)
    assert late_ranks(rows) == {LATE_RANK}
    assert rows["start_ns"].is_null().all()


def test_enqueue_times_of_nccl_give_no_waits(tmp_path):
    rows = join.joined(tmp_path, JOB, join.flight_recorder(COLLECTIVES)).get("collectives")
    assert rows["call"].is_not_null().all()
    assert rows["wait_ns"].is_null().all()


def test_enqueue_times_of_gloo_give_waits_within_a_host_only(tmp_path):
    tables = join.joined(
        tmp_path, JOB, join.flight_recorder(COLLECTIVES, beta_ahead, backend="gloo")
    )

    rows = tables.get("collectives")
    assert set(rows.drop_nulls("wait_ns")["group"]) == {"1", "2"}
    assert set(rows["timed_by"]) == {"flight_recorder_enqueue"}
    assert rows["transfer_ns"].is_null().all()
    assert tables.get("clocks").select("offset_ns", "method").row(1) == (None, "unknown")


def measured(beta_ns, uncertainty_ns):
    offsets = (("alpha", 9 * MS), ("beta.cluster", 9 * MS + beta_ns))
    rows = [{"host": h, "offset_ns": ns, "uncertainty_ns": uncertainty_ns} for h, ns in offsets]
    return {"clock_probes": rows}


def test_a_measured_offset_gives_waits_across_hosts_from_enqueue_times(tmp_path):
    dumps = join.flight_recorder(COLLECTIVES, beta_ahead, backend="gloo")
    tables = join.joined(tmp_path, JOB, dumps, measured(50 * MS, 20 * US))

    assert tables.get("collectives")["wait_ns"].is_not_null().all()
    assert late_ranks(tables.get("collectives")) == {LATE_RANK}
    beta = tables.get("clocks").select("offset_ns", "uncertainty_ns", "method").row(1)
    assert beta == (50 * MS, 40 * US, "measured")


def test_end_times_outweigh_an_offset_that_has_moved_since_it_was_measured(tmp_path):
    trace = join.trace(COLLECTIVES, beta_ahead, tells=("group", "seq"))
    tables = join.joined(tmp_path, JOB, trace, measured(0, 1))
    assert_true_waits(tables.get("collectives"), COLLECTIVES, 2 * US)


def test_a_receive_waits_for_its_send(tmp_path):
    rows = join.joined(tmp_path, JOB, join.trace(CALLS, tells=("group", "peer"))).get("collectives")
    messages = [call for call in CALLS if call.peer is not None]
    assert_true_waits(rows.drop_nulls("peer"), messages, 2 * US)


def test_ranks_in_different_operations_wait_for_nothing_known(tmp_path):
    dumps = join.flight_recorder(COLLECTIVES, timing=True)
    dumps["flight_recorder_summary"][0]["op"] = "all_reduce"
    rows = join.joined(tmp_path, JOB, dumps).get("collectives")
    assert rows.filter(group="1", seq=1)["wait_ns"].to_list() == [None, None]


@pytest.mark.parametrize(
    "names",
    [("10.0.0.1", "10.0.0.2"), ("node.rack1", "node.rack2")],
    ids=["addresses", "domains"],
)
@pytest.mark.parametrize("timed", [True, False])
def test_hosts_that_differ_only_after_a_dot_have_a_clock_each(tmp_path, names, timed):
    named = dict(zip(("alpha", "beta"), names, strict=True))
    job = JOB | {"processes": [row | {"host": named[row["host"]]} for row in JOB["processes"]]}
    if timed:
        views = [join.trace(COLLECTIVES, beta_ahead, tells=("group", "seq"))]
    else:
        probes = measured(50 * MS, US)["clock_probes"]
        probes = [row | {"host": name} for row, name in zip(probes, names, strict=True)]
        dumps = join.flight_recorder(COLLECTIVES, beta_ahead, backend="gloo")
        views = [dumps, {"clock_probes": probes}]

    tables = join.joined(tmp_path, job, *views)

    assert tables.get("clocks")["offset_ns"].to_list() == pytest.approx([0, 50 * MS], abs=5 * US)
    assert late_ranks(tables.get("collectives")) == {LATE_RANK}


def test_a_clocks_drift_does_not_turn_a_wait_into_a_transfer(tmp_path):
    """At the end of the run, the late rank seems to come after alpha's ranks have left."""
    calls = join.run_job(steps=10, step=join.ONE_SIZE)
    calls.sort(key=lambda call: (call.rank, call.issued))
    drift = {call: 2 * US * call.number * (join.HOSTS[call.rank] == "beta") for call in calls}
    drifted = [replace(c, start=c.start + ns, end=c.end + ns) for c, ns in drift.items()]

    trace = join.trace(drifted, tells=("group", "seq"))
    rows = join.joined(tmp_path, JOB, trace).get("collectives")

    assert_true_waits(rows, calls, 45 * US)
    assert late_ranks(rows) == {LATE_RANK}
