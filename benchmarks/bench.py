"""What the cases share: cached inputs, a scratch folder, repeated runs and the verdicts."""

from __future__ import annotations

import inspect
import json
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import Cost, measure
from ranktrace.files import sha256

TOOLS = Path(__file__).parents[1] / ".tools"
BIN = Path(sys.executable).parent
RANKTRACE = BIN / "ranktrace"

# A run this long varies little, and repeating it would take most of the benchmark's time.
_ONCE_FROM_S = 60


class Input(NamedTuple):
    folder: Path
    megabytes: float
    built: Any  # what the builder returned, with a path as text


@dataclass
class Bench:
    folder: Path
    scale: float
    repeats: int
    with_peers: bool
    missed: int = 0

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    @property
    def log(self) -> Path:
        """The output of the latest command."""
        return self.folder / "command.log"

    def input(self, build: Callable[..., object], times: float = 1, **options: int) -> Input:
        builder, scale = Path(inspect.getfile(build)), self.scale * times
        words = [builder.stem, f"{scale:g}", *map(str, options.values()), sha256(builder)[:8]]
        folder = self.folder / "inputs" / "-".join(words)
        receipt = folder.with_name(f"{folder.name}.json")
        if not (receipt.exists() and folder.exists()):
            print(f"  (building {folder})", flush=True)
            shutil.rmtree(folder, ignore_errors=True)
            receipt.write_text(json.dumps(build(folder, scale, **options), default=str))
        # Reading it once puts both sides on the same footing: in the page cache.
        size = 0
        for path in folder.iterdir():
            with path.open("rb") as file:
                while piece := file.read(1 << 24):
                    size += len(piece)
        return Input(folder, size / 1e6, json.loads(receipt.read_text()))

    def run(
        self, command: Sequence[str | Path], *, fresh: Path | None = None, cwd: Path | None = None
    ) -> Cost:
        """The median time and the highest peak. `fresh` is emptied before each run."""
        costs: list[Cost] = []
        while len(costs) < self.repeats and not (costs and costs[0].seconds >= _ONCE_FROM_S):
            if fresh:
                shutil.rmtree(fresh, ignore_errors=True)
                fresh.mkdir(parents=True)
            costs.append(measure(command, self.log, cwd))
        median = sorted(costs)[len(costs) // 2]
        return Cost(median.seconds, max(cost.peak_mb for cost in costs))

    def show(self, what: str, figure: object) -> None:
        print(f"  {what:<34}{figure}", flush=True)

    def at_least(self, what: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(what, f"{value:,.2f}{unit}", f"at least {target:,g}{unit}", value >= target)

    def at_most(self, what: str, value: float, target: float, unit: str = "x") -> None:
        self._judge(what, f"{value:,.2f}{unit}", f"at most {target:,g}{unit}", value <= target)

    def _judge(self, what: str, value: str, target: str, met: bool) -> None:
        self.missed += not met
        self.show(what, f"{value:<24}target {target}: {'met' if met else 'MISSED'}")
