"""How often `ranktrace compare` fails a config against itself, and catches a 30% slowdown.

Fresh launches for every comparison would take hours. So one campaign launches a pool, in turns, of
a small job and of the same job with 30% more arithmetic in each step. Each comparison draws its
two sides from the pool by seed, with no launch on both, and goes through the code of `ranktrace
compare` at its default threshold. Draws share launches, so the rates describe this pool on this
machine, and they leave out any drift between two campaigns that are run at different times.

Exits 1 unless at most 1 in 20 false alarms is raised and at least 9 in 10 slowdowns are caught.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import polars as pl

from ranktrace.cli.compare import DEFAULT_THRESHOLD_PCT
from ranktrace.compare.comparison import comparison
from ranktrace.compare.sides import Side, open_side
from ranktrace.compare.variants import Run, Variant, gather

MOST_FALSE_ALARMS = 0.05
LEAST_CAUGHT = 0.9
PRODUCTS = ("100", "130")

WORKLOAD = """
import sys
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.zeros(256))
optimizer = torch.optim.SGD([weight], lr=0.1)
matrix, product = torch.rand(256, 256), torch.empty(256, 256)
for _ in range(30):
    for _ in range(int(sys.argv[-1])):
        torch.mm(matrix, matrix, out=product)
    weight.grad = product[0].clone()
    dist.all_reduce(weight.grad)
    optimizer.step()
dist.destroy_process_group()
"""


def launch_pool(folder: Path, launches: int) -> Path:
    config = {
        "run_id": "pool",
        "backend": "gloo",
        "workload": {"script": "workload.py"},
        "repeats": launches,
        "debug_configs": [{"name": "plain"}],
        "sweep": {"args": {"--products": PRODUCTS}},
        "publish": {"allow_args": ["--products"]},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "workload.py").write_text(WORKLOAD)
    (folder / "ranktrace.yaml").write_text(json.dumps(config))
    if subprocess.run([sys.executable, "-m", "ranktrace", "run"], cwd=folder).returncode:
        sys.exit("the pool's campaign failed")
    return folder / "results" / "pool"


class Pool:
    def __init__(self, results: Path) -> None:
        self._whole = open_side(results)
        by_products = {v.swept["args.--products"]: v for v in self._whole.variants}
        self.base, self.slowed = (by_products[count] for count in PRODUCTS)
        self._table = cache(lambda name: self._whole.scan(name).collect())

    def fails_gate(self, base: Sequence[Run], new: Sequence[Run]) -> bool:
        table = comparison(self._side(base), self._side(new), DEFAULT_THRESHOLD_PCT)
        return bool((table["verdict"] == "worse").any())

    def _side(self, runs: Sequence[Run]) -> Side:
        configs = {run.name: "plain" for run in runs}

        def scan(table: str) -> pl.LazyFrame:
            return self._table(table).lazy().filter(pl.col("run").is_in(list(configs)))

        findings = [finding for run in runs for finding in run.findings]
        return Side(self._whole.manifest, scan, gather(scan, configs, findings))


def step_ms(variant: Variant) -> list[float]:
    (times,) = (times for case, times in variant.times.items() if case.metric == "step_time")
    return [time / 1e3 for time in times]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--pool", type=int, default=15, help="launches of each of the two jobs")
    parser.add_argument("--side", type=int, default=5, help="launches a side")
    parser.add_argument("--draws", type=int, default=200, help="comparisons of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the pool here")
    options = parser.parse_args()
    side = options.side
    if side < 2 or options.pool < 2 * side or options.draws < 1:
        parser.error("a side needs 2 launches, the pool two sides, and a rate one draw")
    with tempfile.TemporaryDirectory() as scratch:
        pool = Pool(launch_pool(options.keep or Path(scratch), options.pool))
        draw = random.Random(options.seed).sample
        alarms = caught = 0
        for number in range(options.draws):
            same = draw((pool.slowed if number % 2 else pool.base).runs, 2 * side)
            alarms += pool.fails_gate(same[:side], same[side:])
            caught += pool.fails_gate(draw(pool.base.runs, side), draw(pool.slowed.runs, side))
    base, slowed = step_ms(pool.base), step_ms(pool.slowed)
    for name, times in (("base", base), ("slowed", slowed)):
        spread = statistics.stdev(times) / statistics.mean(times)
        print(f"{name}: {statistics.median(times):.1f} ms a step, launches differ by {spread:.1%}")
    print(f"the real slowdown: {statistics.median(slowed) / statistics.median(base) - 1:.1%}")
    print(f"a config against itself failed the gate in {alarms} of {options.draws}")
    print(f"the slowdown was caught in {caught} of {options.draws}")
    is_met = alarms <= MOST_FALSE_ALARMS * options.draws and caught >= LEAST_CAUGHT * options.draws
    print("target met" if is_met else "target missed")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
