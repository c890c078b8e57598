"""How much the Flight Recorder plus `stages` slow a training step of probes/train.py.

One job runs under `ranktrace run`, its twin under plain torchrun with the recorder off. They take
turns on the machine in short slices, the other being suspended with all its threads, so that
drift hits both alike. Each pair of launches gives one figure, and the interval is over the pairs:
two processes can differ by a per cent for no reason but their memory layout.

Exits 1 unless the whole 95% interval is below the target. Other flags go to the training script.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import mmap
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from scipy import stats

import ranktrace

TARGET_PCT = 2.0
TRAIN = Path(__file__).resolve().parents[1] / "probes" / "train.py"
SLICE_S = 0.25
WARMUP_STEPS = 100
PATIENCE_S = 300
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Both jobs run this. It shares two numbers: the steps taken, and the step to stop after.
WORKLOAD = """
import itertools, mmap, os, runpy, sys
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

with open(sys.argv[1], "r+b") as file:
    shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
steps, is_first = itertools.count(1), os.environ["RANK"] == "0"

def count_step(*_):
    step = next(steps)
    if is_first:
        shared[0] = step
    if step == shared[1]:
        dist.barrier()
        dist.destroy_process_group()
        sys.exit(0)

register_optimizer_step_post_hook(count_step)
sys.argv = [*sys.argv[2:], "--steps", str(10**9)]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Job:
    def __init__(self, folder: Path, *, observed: bool, ranks: int, flags: list[str]) -> None:
        folder.mkdir()
        self.folder = folder
        self.steps = 0
        self.seconds = 0.0
        (folder / "workload.py").write_text(WORKLOAD)
        (folder / "shared").write_bytes(bytes(16))
        with (folder / "shared").open("r+b") as file:
            self._shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        arguments = [str(folder / "shared"), str(TRAIN), *flags]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        if observed:
            config = {
                "run_id": "cost",
                "launch": {"nproc_per_node": ranks, "timeout_s": 3600},
                "workload": {"script": "workload.py", "args": arguments},
                "debug_configs": [{"name": "observed", "instruments": ["stages"]}],
            }
            (folder / "cost.yaml").write_text(json.dumps(config))
            command = ["ranktrace", "run", "--cores", "all", "--configfile", "cost.yaml"]
        else:
            environment.update(TORCH_FR_BUFFER_SIZE="0", TORCH_NCCL_TRACE_BUFFER_SIZE="0")
            command = ["torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
            command += ["workload.py", *arguments]
        with (folder / "log").open("wb") as log:
            self._process = psutil.Popen(
                [sys.executable, "-m", *command],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                # Ctrl-C would end the launcher alone, and its workers could no longer be found.
                process_group=0,
            )
        self._tree: list[psutil.Process] = []

    def warm_up_and_suspend(self) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while self._shared[0] < WARMUP_STEPS:
            if self._process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the job did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.05)
        self._tree = [self._process, *self._process.children(recursive=True)]
        self._signal("suspend")

    def run_slice(self) -> None:
        steps = self._shared[0]
        self._signal("resume")
        began = time.perf_counter()
        time.sleep(SLICE_S)
        self._signal("suspend")
        self.seconds += time.perf_counter() - began
        self.steps += self._shared[0] - steps

    def finish(self) -> None:
        self._shared[1] = self._shared[0] + 5
        self._signal("resume")
        if self._process.wait(PATIENCE_S):
            sys.exit(f"the job failed:\n{(self.folder / 'log').read_text()}")

    def kill(self) -> None:
        if self._process.poll() is None:
            self._tree += [self._process, *self._process.children(recursive=True)]
        self._signal("kill")

    def _signal(self, action: str) -> None:
        # The workers are last in the list. They come last both ways, so the delays cancel.
        for process in self._tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()


@contextlib.contextmanager
def started(folder: Path, *, observed: bool, ranks: int, flags: list[str]) -> Iterator[Job]:
    job = Job(folder, observed=observed, ranks=ranks, flags=flags)
    try:
        job.warm_up_and_suspend()
        yield job
        job.finish()
    finally:
        job.kill()


def measure_pair(ranks: int, slices: int, flags: list[str]) -> tuple[float, float]:
    """Seconds a step: plain, then observed."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (
            started(folder / "observed", observed=True, ranks=ranks, flags=flags) as observed,
            started(folder / "plain", observed=False, ranks=ranks, flags=flags) as plain,
        ):
            for _ in range(slices):
                plain.run_slice()
                observed.run_slice()
        tables = ranktrace.load(observed.folder / "results" / "cost")
        if tables["flight_recorder_summary"].empty or tables["process_samples"].empty:
            sys.exit("the observed job was not observed")
    return plain.seconds / plain.steps, observed.seconds / observed.steps


def leave(number: int, _frame: object) -> None:
    """By an exception, so that the jobs are killed. A second signal must not cut that short."""
    for each in INTERRUPTS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=8, help="pairs of launches, at least 2")
    parser.add_argument("--slices", type=int, default=60, help="turns that each job gets")
    options, flags = parser.parse_known_args()
    if options.pairs < 2:
        parser.error("an interval needs at least 2 pairs")
    for number in INTERRUPTS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, leave)
    slowdowns = []
    for _ in range(options.pairs):
        plain, observed = measure_pair(options.ranks, options.slices, flags)
        slowdowns.append(100 * (observed / plain - 1))
        times = f"plain {plain * 1e3:.3f} ms, observed {observed * 1e3:.3f} ms"
        print(f"{times}: {slowdowns[-1]:+.2f}%", flush=True)
    mean = statistics.mean(slowdowns)
    margin = stats.t.ppf(0.975, len(slowdowns) - 1) * stats.sem(slowdowns)
    low, high = mean - margin, mean + margin
    verdict = "met" if high < TARGET_PCT else "missed" if low > TARGET_PCT else "inconclusive"
    print(f"slowdown {mean:+.2f}% (95%: {low:+.2f} to {high:+.2f}); under {TARGET_PCT}%: {verdict}")
    return int(verdict != "met")


if __name__ == "__main__":
    sys.exit(main())
