"""What a `Profiler` scope costs beside `torch.profiler.record_function`.

The comparison is with torch's cheapest case: no torch profiler is recording. Exits 1 when a
target is missed.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from torch.profiler import record_function

from ranktrace import Profiler

SCOPES = 20_000
ROUNDS = 31
TARGETS = {"recording": 0.5, "disabled": 0.1}


def nanoseconds_each(scope: Callable[[str], AbstractContextManager[object]]) -> float:
    began = time.thread_time_ns()
    for _ in range(SCOPES):
        with scope("step"):
            pass
    return (time.thread_time_ns() - began) / SCOPES


def measure_round() -> dict[str, float]:
    with Profiler() as profiler:
        recording = nanoseconds_each(profiler.scope)
    if profiler.stats()["events"] != SCOPES:
        raise RuntimeError("the profiler did not record every scope")
    return {
        "recording": recording,
        "record_function": nanoseconds_each(record_function),
        "disabled": nanoseconds_each(Profiler().scope),
    }


def main() -> int:
    rounds = [measure_round() for _ in range(ROUNDS)]
    print(f"record_function {statistics.median(r['record_function'] for r in rounds):6.0f} ns")
    missed = False
    for case, target in TARGETS.items():
        cost = statistics.median(r[case] for r in rounds)
        ratio = statistics.median(r[case] / r["record_function"] for r in rounds)
        missed |= ratio > target
        verdict = "missed" if ratio > target else "met"
        print(f"{case:15} {cost:6.0f} ns, {ratio:.3f} of it (target {target}: {verdict})")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
