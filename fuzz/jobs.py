"""Take damaged jobs through to the report, and show each traceback, hang and runaway of memory.

A case follows from its number (and from whether the corpus is there), so `--first N --cases 1`
repeats it. The files of a faulty case are kept, for `ranktrace analyze` or for a test.
"""

# ruff: noqa: ANN001, ANN201, ANN202

import argparse
import contextlib
import faulthandler
import itertools
import multiprocessing
import random
import resource
import shutil
import sys
import tempfile
import time
from pathlib import Path

from faults import fault_of
from mutate import mutate_job
from seeds import corpus_jobs, made_up_jobs

_CPU_SECONDS = 15
_WALL_SECONDS = 60
_PEAK_KIB = 1 << 20
_DATA_BYTES = 4 << 30
_SHARE_FROM_CORPUS = 0.2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="when to stop")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--cases", type=int, help="stop after this many")
    parser.add_argument("--keep", type=Path, default=Path("results/fuzz"), help="for faulty cases")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    seeds = made_up_jobs(), corpus_jobs()
    faults, done = set(), 0
    with tempfile.TemporaryDirectory() as scratch, contextlib.closing(_Worker()) as worker:
        for number in itertools.islice(itertools.count(args.first), args.cases):
            if time.monotonic() > deadline:
                break
            case = Path(scratch, str(number))
            _write_case(case / "files", number, *seeds)
            fault = worker.try_case(case)
            # The first line says where it failed, which tells one fault from another.
            if fault and (place := fault.partition("\n")[0]) not in faults:
                faults.add(place)
                kept = shutil.copytree(case / "files", args.keep / case.name, dirs_exist_ok=True)
                print(f"case {number} ({kept}): {fault}\n", flush=True)
            shutil.rmtree(case)
            done += 1
    print(f"{done} cases, {len(faults)} distinct faults")
    return 1 if faults else 0


def _write_case(folder, number, made_up, real):
    draw = random.Random(number)
    jobs = real if draw.random() < _SHARE_FROM_CORPUS and real else made_up
    folder.mkdir(parents=True)
    for name, content in mutate_job(draw.choice(jobs), draw).items():
        (folder / name).write_bytes(content)


class _Worker:
    """Cases run in a process of their own, which is replaced when one kills or bloats it."""

    def __init__(self) -> None:
        self._start()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=[theirs])
        self._process.start()
        theirs.close()

    def try_case(self, case):
        self._pipe.send(case)
        try:
            fault, peak_kib = self._pipe.recv()
            if peak_kib <= _PEAK_KIB:
                return fault
            fault = f"took {peak_kib >> 10} MiB of memory"
        except EOFError:
            fault = f"case {case.name} hung or killed its process: see the stack above"
        self.close()
        self._start()
        return fault

    def close(self):
        self._process.kill()
        self._process.join()


def _serve(pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (_DATA_BYTES, _DATA_BYTES))
    faulthandler.enable()
    while True:
        case = pipe.recv()
        faulthandler.dump_traceback_later(_WALL_SECONDS, exit=True, file=sys.__stderr__)
        started = time.process_time()
        fault = fault_of(case, whole=True)
        if not fault and (seconds := time.process_time() - started) > _CPU_SECONDS:
            fault = f"took {seconds:.0f} CPU seconds"
        faulthandler.cancel_dump_traceback_later()
        pipe.send((fault, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


if __name__ == "__main__":
    sys.exit(main())
