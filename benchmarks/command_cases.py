"""What ranktrace itself costs: starting up, and a campaign against its bare launches."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import answers
from benchmarks.bench import RANKTRACE, Bench
from ranktrace.launch.commands import node_commands, probe_args
from ranktrace.plan.model import Plan
from ranktrace.programs import find_nsys
from ranktrace.results_folder import ResultsFolder
from ranktrace.worker import gpus


def help_text(bench: Bench) -> None:
    """ranktrace --help"""
    bench.at_most("time", bench.run([RANKTRACE, "--help"]).seconds, 0.3, " s")


def campaign(bench: Bench) -> None:
    """the default campaign"""
    folder, bare = bench.scratch / "campaign", bench.scratch / "bare"
    ours = bench.run([RANKTRACE, "run"], fresh=folder, cwd=folder)
    bench.show("ranktrace run", ours)
    bench.at_most(
        "again, nothing to do", bench.run([RANKTRACE, "run"], cwd=folder).seconds, 3, " s"
    )
    if not bench.with_peers:
        return
    results = ResultsFolder(folder / "results" / "default")
    script = "\n".join(["set -e", *map(shlex.join, _launches(Plan.read(results.plan), bare))])
    theirs = bench.run(["bash", "-c", script], fresh=bare, cwd=bare)
    bench.show("the same launches from a shell", theirs)
    bench.at_most("time against the shell", ours.seconds / theirs.seconds, 1.25)
    published = answers.table(results.root, "measurement_summary").collect().height
    written = sum(
        file.read_text().count('["measurement_summary",') for file in bare.glob("*/records/*")
    )
    answers.require(0 < published == written, f"{published} measurements against {written}")
    bench.show("both say", f"{published} measurements")


def _launches(plan: Plan, root: Path) -> Iterator[list[str]]:
    """The probe under plain torchrun and nsys: no agent, no Flight Recorder, no analysis."""
    nsys, device = find_nsys(), "gpu" if gpus.has_driver() else "cpu"
    for launch in plan.launches:
        assert launch.program.script and launch.program.probe
        folder = root / launch.run
        commands = node_commands(launch, folder, 0)
        env = ["env", *(f"{name}={value}" for name, value in launch.env.items() if value)]
        probe = [launch.program.script, *probe_args(launch.program.probe, folder)]
        torchrun = [sys.executable, *commands["torchrun"], *probe]
        yield ["mkdir", "-p", str(folder / "nsys"), str(folder / "records")]
        if nsys and "nsys_profile" in commands:
            yield [*env, str(nsys), *commands["nsys_profile"][device], *torchrun]
            yield [str(nsys), *commands["nsys_stats"][device]]
        else:
            yield [*env, *torchrun]
