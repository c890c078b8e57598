"""Everything that can be had from running workers without stopping them."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from ranktrace.collect.live.capture import describe_workers, printable
from ranktrace.collect.live.dump_pipe import NoDumpError, fetch_dump
from ranktrace.collect.live.py_spy import NoStacksError, read_stacks
from ranktrace.collect.live.tally import Tally
from ranktrace.collect.live.workers import LiveWorker
from ranktrace.collect.nvml import NvmlCollector
from ranktrace.worker.records import RecordFile

DUMP_TIMEOUT_S = 30.0
_CPU_INTERVAL_S = 0.5
_GPU_INTERVAL_MS = 250


def take_snapshot(workers: Sequence[LiveWorker], folder: Path) -> list[dict[str, Any]]:
    """Returns the rows of `instruments`, which say what could not be had."""
    with closing(Tally(folder / "records.jsonl", host=socket.gethostname())) as records:
        describe_workers(workers, "snapshot", records)
        gpus = NvmlCollector({"interval_ms": _GPU_INTERVAL_MS}, folder / "nvml", records)
        # All at once, so that the ranks' dumps are of one moment and a stuck GPU delays none.
        with ThreadPoolExecutor(len(workers)) as pool:
            gathering = [pool.submit(_gather, worker, folder, records) for worker in workers]
            gpus.start([worker.for_collectors() for worker in workers])
        gpus.stop()
        for result in gathering:
            result.result()
        return records.reports


def _gather(worker: LiveWorker, folder: Path, records: RecordFile) -> None:
    def state() -> None:
        records.write("process_states", rank=worker.rank, **_process_state(worker.process))

    def stacks() -> None:
        own = {"rank": worker.rank, "trigger": "snapshot"}
        records.write_many("stacks", (row | own for row in read_stacks(worker.pid)))

    # The dump comes last, since writing it changes what the other two would see.
    steps: dict[str, Callable[[], None]] = {
        "process_state": state,
        "py_spy": stacks,
        "flight_recorder": lambda: fetch_dump(worker, folder / "flight", DUMP_TIMEOUT_S),
    }
    for instrument, step in steps.items():
        status, detail = "ok", None
        try:
            step()
        except (NoDumpError, NoStacksError) as error:
            status, detail = "not_available", str(error)
        except (OSError, psutil.Error) as error:
            status, detail = "failed", printable(str(error))
        if detail and not worker.is_alive():
            detail = "the worker ended meanwhile"
        records.write(
            "instruments", instrument=instrument, rank=worker.rank, status=status, detail=detail
        )


def _process_state(process: psutil.Process) -> dict[str, Any]:
    cpu_pct = process.cpu_percent(_CPU_INTERVAL_S)
    wchan = Path(f"/proc/{process.pid}/wchan")  # absent from some kernels
    channel = wchan.read_text() if wchan.exists() else "0"
    return {
        "pid": process.pid,
        "time_ns": time.time_ns(),
        "state": process.status(),
        "wait_channel": None if channel == "0" else channel,
        "cpu_pct": cpu_pct,
        "rss_gb": process.memory_info().rss / 1e9,
        "threads": process.num_threads(),
    }
