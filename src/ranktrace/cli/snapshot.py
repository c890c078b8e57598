"""Gather dumps, stacks and GPU state from a hung job's workers on this node.

The workers are neither stopped nor signalled. Run it on every node of the job with the same
--out, then `ranktrace analyze` on that folder.
"""

from __future__ import annotations

import argparse
import shlex
from collections import defaultdict
from pathlib import Path

_TITLES = {
    "flight_recorder": "Flight Recorder dumps",
    "py_spy": "Python stacks",
    "process_state": "Process state",
    "nvml": "GPU state",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pids",
        metavar="PID",
        type=int,
        nargs="*",
        help="torchrun or workers (default: your torch.distributed job on this node)",
    )
    parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="gets a new folder for this snapshot"
    )


def run(args: argparse.Namespace) -> int:
    from ranktrace.collect.live.capture import new_folder
    from ranktrace.collect.live.snapshot import take_snapshot
    from ranktrace.collect.live.workers import find_workers

    workers = find_workers(args.pids)
    folder = new_folder(args.out, "snapshot", workers)
    outcomes = defaultdict(list)
    for report in take_snapshot(workers, folder):
        outcome = report["status"].replace("_", " ")
        if report["status"] != "ok":
            outcome += f": {report['detail']}"
        outcomes[report["instrument"], outcome].append(report.get("rank"))
    lines = [f"Snapshot of {', '.join(worker.label for worker in workers)} in {folder}"]
    for instrument, title in _TITLES.items():
        for (name, outcome), ranks in outcomes.items():
            if name == instrument:
                known = ", ".join(map(str, sorted(rank for rank in ranks if rank is not None)))
                lines.append(f"  {title}{f' (rank {known})' if known else ''}: {outcome}")
    lines.append(f"Next: ranktrace analyze {shlex.quote(str(args.out))} --out RESULTS")
    print("\n".join(lines))
    return 0
