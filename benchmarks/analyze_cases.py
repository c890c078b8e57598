"""The whole of `ranktrace analyze`, through to the published report, against each format's peer."""

from __future__ import annotations

import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

from benchmarks import answers
from benchmarks.bench import BIN, RANKTRACE, TOOLS, Bench, Input
from benchmarks.inputs import flight_recorder, kineto, nccl_log, nsys_sqlite
from benchmarks.measure import BenchmarkError, Cost
from ranktrace.programs import find_nsys

_PEERS = Path(__file__).with_name("peers")
_PEERS_LOCK = Path(__file__).parents[1] / "envs" / "peers.lock"
_MOST_GROWTH = 12
_ONE_FILE_MB = 1000


def profiler(bench: Bench) -> None:
    """torch.profiler traces of 8 ranks"""
    traces = bench.input(kineto.build)
    _against_hta(bench, traces, _analyze(bench, traces, again=True), target=4)


def profiler_x10(bench: Bench) -> None:
    """torch.profiler traces of 8 ranks, ten times as long"""
    small, traces = bench.input(kineto.build), bench.input(kineto.build, 10)
    _against_hta(bench, traces, _growth(bench, small, traces), target=6)


def profiler_2gb(bench: Bench) -> None:
    """one torch.profiler trace of 2 GB"""
    ours = _analyze(bench, bench.input(kineto.build, 64, ranks=1))
    bench.at_most("memory", ours.peak_mb, _ONE_FILE_MB, " MB")


def flight(bench: Bench) -> None:
    """Flight Recorder dumps of 256 ranks x 2,000 entries, one hang"""
    dumps = bench.input(flight_recorder.build)
    ours = _analyze(bench, dumps, again=True)
    answers.blames(_results(bench), dumps.built)
    command: list[str | Path] = [BIN / "torchfrtrace", dumps.folder, "--prefix=nccl_trace_rank_"]
    if theirs := _against(bench, "torchfrtrace", command, ours, target=3):
        bench.at_most("memory against the peer", ours.peak_mb / theirs.peak_mb, 0.5)
        bench.show("both say", answers.same_culprit(dumps.built, bench.log))


def flight_x10(bench: Bench) -> None:
    """Flight Recorder dumps of 2,560 ranks"""
    small, dumps = bench.input(flight_recorder.build), bench.input(flight_recorder.build, 10)
    _growth(bench, small, dumps)
    answers.blames(_results(bench), dumps.built)


def flight_4096(bench: Bench) -> None:
    """Flight Recorder dumps of 4,096 ranks"""
    dumps = bench.input(flight_recorder.build, 16)
    bench.at_most("memory", _analyze(bench, dumps).peak_mb, 2000, " MB")
    answers.blames(_results(bench), dumps.built)


def log(bench: Bench) -> None:
    """an NCCL log of COLL and TUNING lines"""
    text = bench.input(nccl_log.build)
    ours = _analyze(bench, text, again=True)
    csv = _peer_output(bench) / "lines.csv"
    command = [sys.executable, str(_PEERS / "regex_loop.py"), text.built, str(csv)]
    if _against(bench, "a loop of four regexes", command, ours, target=1.5):
        bench.show("both say", answers.same_lines(_results(bench), csv))


def log_x10(bench: Bench) -> None:
    """one NCCL log of 2 GB"""
    ours = _growth(bench, bench.input(nccl_log.build), bench.input(nccl_log.build, 10))
    bench.at_most("memory", ours.peak_mb, _ONE_FILE_MB, " MB")


def nsys(bench: Bench) -> None:
    """an nsys SQLite export of 8 ranks"""
    program = find_nsys()
    if bench.with_peers and not program:
        raise BenchmarkError("nsys is not installed: `ranktrace doctor` says how to get it")
    export = bench.input(nsys_sqlite.build)
    ours = _analyze(bench, export, again=True)
    reports, stem = ("cuda_gpu_trace", "nvtx_gpu_proj_trace"), _peer_output(bench) / "stats"
    flags = [f"--report={','.join(reports)}", "--format=csv", f"--output={stem}"]
    if _against(bench, "nsys stats", [str(program), "stats", *flags, export.built], ours, target=2):
        files = (Path(f"{stem}_{report}.csv") for report in reports)
        bench.show("both say", answers.same_gpu_work(_results(bench), *files))


def nsys_x10(bench: Bench) -> None:
    """an nsys SQLite export ten times as long"""
    _growth(bench, bench.input(nsys_sqlite.build), bench.input(nsys_sqlite.build, 10))


def _results(bench: Bench) -> Path:
    return bench.scratch / "results"


def _peer_output(bench: Bench) -> Path:
    return bench.scratch / "peer"


def _analyze(bench: Bench, given: Input, *, again: bool = False) -> Cost:
    command: list[str | Path] = [RANKTRACE, "analyze", given.folder, "--out", _results(bench)]
    cost = bench.run(command, fresh=_results(bench))
    bench.show(f"ranktrace analyze, {given.megabytes:,.0f} MB", cost)
    if again:
        bench.show("again, files unchanged", bench.run(command))
    answers.all_read(_results(bench))
    return cost


def _growth(bench: Bench, small: Input, large: Input) -> Cost:
    before, after = _analyze(bench, small), _analyze(bench, large)
    bench.at_most("growth of the time", after.seconds / before.seconds, _MOST_GROWTH)
    return after


def _against(
    bench: Bench, peer: str, command: Sequence[str | Path], ours: Cost, target: float
) -> Cost | None:
    if not bench.with_peers:
        return None
    theirs = bench.run(command, fresh=_peer_output(bench))
    bench.show(peer, theirs)
    bench.at_least("speed against the peer", theirs.seconds / ours.seconds, target)
    return theirs


def _against_hta(bench: Bench, traces: Input, ours: Cost, target: float) -> None:
    if bench.with_peers:
        csv = _peer_output(bench) / "breakdown.csv"
        command: list[str | Path] = [
            _peers_python(),
            _PEERS / "hta_breakdown.py",
            traces.folder,
            csv,
        ]
        _against(bench, "HolisticTraceAnalysis", command, ours, target)
        bench.show("both say", answers.same_breakdown(_results(bench), csv))


def _peers_python() -> Path:
    folder = TOOLS / "peers"
    python, installed = folder / "bin" / "python", folder / _PEERS_LOCK.name
    if not installed.exists() or installed.read_text() != _PEERS_LOCK.read_text():
        print(f"  (installing {_PEERS_LOCK} in {folder})", flush=True)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        pip = [str(python), "-m", "pip", "install", "--quiet", "--no-deps"]
        if subprocess.run([*pip, f"--requirement={_PEERS_LOCK}"]).returncode:
            raise BenchmarkError("the peers could not be installed: --no-peers runs without them")
        installed.write_text(_PEERS_LOCK.read_text())
    return python
