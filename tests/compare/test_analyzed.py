"""Comparing what `ranktrace analyze` made of files."""

from support.compare import JITTER, compare, rows_of

from ranktrace.cli import main

SIZES = [1 << shift for shift in range(20, 25)]
HEAD = """\
# Collective test starting: all_reduce_perf
# nThread 1 nGpus 2 minBytes 1048576 maxBytes 16777216 step: 2(factor) warmup iters: 5 iters: 20
# Using devices
#  Rank  0 Group  0 Pid 7 on fern device  0 [0x1b] Made-up GPU
#  Rank  1 Group  0 Pid 7 on fern device  1 [0x2b] Made-up GPU
{log}
#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong
"""


def log(via, *settings):
    lines = [
        *(f"{name} set by environment to 1." for name in settings),
        f"Channel 00/0 : 0[0] -> 1[1] via {via}",
    ]
    return "\n".join(f"fern:7:7 [0] NCCL INFO {line}" for line in lines)


def perf_output(factor, via="P2P/CUMEM", settings=(), wrong=0):
    text = HEAD.format(log=log(via, *settings))
    for size in SIZES:
        time = factor * size / 1e4
        half = f"{time:.2f} {size / time / 1e3:.2f} {size / time / 1e3:.2f} {wrong}"
        text += f"  {size} {size // 4} float sum -1 {half} {half}\n"
    return text + "# Avg bus bandwidth    : 10.0\n"


def analyzed(folder, texts):
    (folder / "files").mkdir(parents=True)
    for number, text in enumerate(texts):
        (folder / "files" / f"{number}.txt").write_text(text)
    assert main(["analyze", str(folder / "files"), "--out", str(folder / "out")]) == 0
    return folder / "out"


def test_nccl_tests_files_and_runs_in_a_file_are_launches(tmp_path):
    base = analyzed(tmp_path / "base", [perf_output(factor) for factor in JITTER])
    slow = [perf_output(2 * factor, "SHM/direct/direct", ["NCCL_P2P_DISABLE"]) for factor in JITTER]
    new = analyzed(tmp_path / "new", ["".join(slow[:3]), *slow[3:], slow[4]])
    assert compare(base, new, tmp_path / "out") == 1
    rows = rows_of(tmp_path / "out", "speed")
    assert [(row["bytes"], row["placement"]) for row in rows] == [
        (size, placement) for size in SIZES for placement in ("in_place", "out_of_place")
    ]
    assert {(r["verdict"], r["cause"], r["base_launches"], r["new_launches"]) for r in rows} == {
        ("worse", "P2P became SHM", 5, 5)
    }
    path = {row["metric"]: row for row in rows_of(tmp_path / "out", "path")}
    assert [path["NCCL_P2P_DISABLE"][side] for side in ("base_text", "new_text")] == [None, "1"]
    assert "failed_runs" not in [row["metric"] for row in rows_of(tmp_path / "out", "correctness")]

    wrong = analyzed(tmp_path / "wrong", [perf_output(1, wrong=3)])
    assert compare(base, wrong, tmp_path / "out") == 1
    assert rows_of(tmp_path / "out", "correctness")[0]["verdict"] == "worse"


def test_logs_alone_compare_by_their_path(tmp_path, capsys):
    base = analyzed(tmp_path / "base", [log("P2P/CUMEM") + "\n"])
    new = analyzed(tmp_path / "new", [log("SHM/direct/direct") + "\n"])
    capsys.readouterr()
    assert compare(base, new, tmp_path / "out") == 0
    said = capsys.readouterr().out
    assert said.startswith("Speed was not compared")
    assert "Path: P2P became SHM" in said


def test_real_files_against_themselves(corpus, tmp_path):
    side = tmp_path / "side"
    assert main(["analyze", str(corpus / "nccl-tests"), "--out", str(side)]) == 0
    assert compare(side, side, tmp_path / "out") == 0
    assert {row["change_pct"] for row in rows_of(tmp_path / "out", "speed")} == {0}


def test_a_real_hang_fails_the_gate(corpus, tmp_path):
    hung, dumps = tmp_path / "hung", corpus / "flight-recorder" / "hung-16rank-gil-lock-a"
    assert main(["analyze", str(dumps), "--out", str(hung)]) == 0
    base = analyzed(tmp_path / "base", [perf_output(1)])
    assert compare(base, hung, tmp_path / "out") == 1
    assert "job ended as hang" in [row["cause"] for row in rows_of(tmp_path / "out", "correctness")]
