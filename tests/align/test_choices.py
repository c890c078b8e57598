"""Algorithm, protocol and transport."""

import polars as pl
from support import join
from support.tables import make_tables

CALLS = sorted(join.run_job(steps=2), key=lambda call: (call.rank, call.issued))
JOB = join.job_tables()


def communicators(transport):
    rows = [
        {
            "communicator": f"id{name}",
            "comm": f"0x{name}",
            "comm_id": f"0xa{name}",
            "comm_rank": members.index(rank),
            "rank": rank,
            "nranks": len(members),
            "host": join.HOSTS[rank],
            "pid": 100 + rank,
            "ordinal": 0,
            "transport": transport(name),
            "file": f"log_{rank}",
        }
        for name, members in join.GROUPS.items()
        for rank in members
    ]
    return {"communicators": rows}


def test_a_kernels_name_gives_no_algorithm(tmp_path):
    rows = join.joined(tmp_path, JOB, join.trace(CALLS)).get("collectives")
    assert rows["algorithm"].is_null().all()
    assert rows["protocol"].is_null().all()


def test_the_leaders_decisions_reach_the_other_ranks_of_its_communicator(tmp_path):
    links = communicators(lambda group: "P2P" if group in "12" else "NET/IB")
    log = join.nccl_log(sorted(CALLS, key=lambda call: call.number))

    rows = join.joined(tmp_path, JOB, links, log).get("collectives")

    calls = [call for call in CALLS if call.op != "barrier"]
    assert rows.filter(pl.col("bytes") > 4).select("rank", "algorithm", "transport").rows() == [
        (c.rank, c.algorithm, "P2P" if c.group in "12" else "NET/IB") for c in calls
    ]


def test_decisions_without_coll_lines_hold_by_size_unless_they_conflict(tmp_path):
    views = join.flight_recorder(CALLS), join.nccl_log(CALLS, coll=False)
    rows = join.joined(tmp_path, JOB, *views).get("collectives")

    # Rank 0 leads groups 1 and 3, and logged Ring for one and Tree for the other at this size.
    small = rows.filter(op="all_reduce", bytes=4096)
    assert set(small.select("group", "algorithm").rows()) == {
        ("1", None),
        ("3", None),
        ("2", "Ring"),
        ("4", "Tree"),
    }
    assert rows.drop_nulls("algorithm")["join"].str.contains("algorithm by size").all()


def test_decisions_come_from_another_launch_only_if_this_one_logged_none(tmp_path):
    calls = [call for call in CALLS if call.group == "0"]
    theirs = join.nccl_log(calls)
    for line in theirs["nccl_debug_evidence"]:
        line["algorithm"] = line.get("algorithm") and "NVLS"
    make_tables(tmp_path / "other", **join.combined(JOB, theirs))

    def reductions(name, *views):
        views = JOB, join.flight_recorder(calls), *views
        tables = join.aligned(tmp_path / name, *views, others=[tmp_path / "other"])
        rows = tables.get("collectives").filter(op="all_reduce")
        return set(rows.select("algorithm", pl.col("join").str.contains("another launch")).rows())

    assert reductions("plain") == {("NVLS", True)}
    assert reductions("logged", join.nccl_log(calls)) == {("Ring", False)}


def test_the_transport_can_come_from_another_launchs_real_log(tmp_path, corpus):
    theirs = join.aligned_files(
        tmp_path / "other", corpus / "nccl-logs/nccl-2.28.9-socket-single-node.log"
    )
    end = theirs.get("communicators").drop_nulls(["rank", "transport"]).row(0, named=True)
    entry = {"rank": end["rank"], "process_group": "0", "collective_seq_id": 1, "op": "all_reduce"}
    ours = {"flight_recorder_summary": [entry], "runs": [{"world_size": end["nranks"]}]}

    rows = join.aligned(tmp_path / "ours", ours, others=[tmp_path / "other/read"]).get(
        "collectives"
    )

    assert rows.select("transport", "join").rows() == [
        (end["transport"], "only source; transport from another launch")
    ]


def test_a_line_belongs_to_the_latest_communicator_at_its_address(tmp_path):
    end = {"rank": 0, "host": "alpha", "pid": 1, "file": "log", "comm": "0x1", "nranks": 2}
    born = [(0, "first", "P2P"), (5, "second", "SHM")]
    ends = [{**end, "ordinal": n, "communicator": name, "transport": via} for n, name, via in born]
    lines = [{**end, "ordinal": n, "kind": "coll_info", "op": "all_reduce"} for n in (1, 4, 6)]

    tables = join.joined(tmp_path, {"communicators": ends, "nccl_debug_evidence": lines})

    assert tables.get("collectives")["transport"].to_list() == ["P2P", "P2P", "SHM"]
