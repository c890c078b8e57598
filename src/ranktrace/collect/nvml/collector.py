"""Sampling the workers' GPUs into `gpu_samples`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pynvml

from ranktrace.collect.collector import Worker
from ranktrace.collect.nvml.device import Device, list_devices
from ranktrace.collect.nvml.driver import describe_gpus
from ranktrace.collect.nvml.mapping import by_uuid, candidates
from ranktrace.worker.records import RecordFile

_DEFAULT_INTERVAL_MS = 50
_TRAFFIC_INTERVAL_S = 0.5
# The interval doubles after this many samples, so that a job of days leaves a file of bounded size.
_SAMPLES_AT_ONE_RATE = 20_000
# A call into the driver of a failed GPU can block for good.
_PATIENCE_S = 15


class NvmlCollector:
    def __init__(self, options: Mapping[str, Any], folder: Path, records: RecordFile) -> None:
        self._interval_s = options.get("interval_ms", _DEFAULT_INTERVAL_MS) / 1000
        self._control = folder.parent / "control"
        self._records = records
        self._devices: list[Device] = []
        self._candidates: dict[Worker, list[Device]] = {}
        self._announced: dict[Worker, Device] = {}
        self._identified: set[Worker] = set()
        self._watched: list[Device] = []
        self._traffic: dict[Device, dict[str, float]] = {}
        self._samples = 0
        self._unavailable: str | None = None
        self._problems: list[str] = []
        self._threads: list[threading.Thread] = []
        self._ready = threading.Event()
        self._stopping = threading.Event()

    def start(self, workers: Sequence[Worker]) -> None:
        self._spawn(lambda: self._sample(workers))
        self._ready.wait(_PATIENCE_S)

    def stop(self) -> None:
        if self._stopping.is_set():
            return
        self._stopping.set()
        deadline = time.monotonic() + _PATIENCE_S
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if any(thread.is_alive() for thread in self._threads):
            self._problems.append("the driver does not answer: look at the Xid lines of dmesg")
        elif self._devices:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()
        self._report()

    def _spawn(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._problems.append(f"sampling ended early ({error})")
            finally:
                self._ready.set()

        self._threads.append(thread := threading.Thread(target=guarded, name="nvml", daemon=True))
        thread.start()

    def _sample(self, workers: Sequence[Worker]) -> None:
        gpus = describe_gpus()
        if gpus.status == "no_driver":
            self._unavailable = gpus.reason
            return
        try:
            pynvml.nvmlInit()  # one lost GPU breaks the description, but not the other GPUs
        except pynvml.NVMLError:
            self._unavailable = gpus.reason
            return
        self._devices, faults = list_devices()
        self._problems += faults
        if not self._devices:
            self._unavailable = gpus.reason
            return
        self._candidates = {
            w: candidates(self._devices, _environment(w.pid), not faults) for w in workers
        }
        self._spawn(self._sample_traffic)
        due = time.monotonic()
        ticks = 0
        while True:
            self._write_sample()
            self._ready.set()
            ticks += 1
            interval = self._interval_s * 2 ** (ticks // _SAMPLES_AT_ONE_RATE)
            due = max(due + interval, time.monotonic())
            if self._stopping.wait(due - time.monotonic()):
                return

    def _sample_traffic(self) -> None:
        self._ready.wait()
        while True:
            for device in self._watched:
                self._traffic[device] = device.read_traffic()
            if self._stopping.wait(_TRAFFIC_INTERVAL_S):
                return

    def _write_sample(self) -> None:
        possible = {worker: self._possible_devices(worker) for worker in self._candidates}
        self._watched = [d for d in self._devices if any(d in some for some in possible.values())]
        memory = {device: device.memory_by_pid() for device in self._watched}
        used = {}
        for worker, some in possible.items():
            # A rank often leaves a small context on GPU 0 as well as working on its own.
            held = [device for device in some if worker.pid in memory[device]]
            if held or len(some) == 1:
                used[worker] = max(held or some, key=lambda d: memory[d].get(worker.pid) or 0)
        self._identified |= used.keys()
        rows = []
        for device in self._watched:
            users = [worker for worker, own in used.items() if own is device]
            if not users and all(w in used for w, some in possible.items() if device in some):
                continue
            row = {"device": device.index, "time_ns": time.time_ns(), **device.read()}
            row |= self._traffic.pop(device, {})
            rows += [
                row | {"rank": worker.rank, "process_memory_gb": memory[device].get(worker.pid)}
                for worker in users
            ] or [row | {"rank": None}]
        self._samples += len(rows)
        self._records.write_many("gpu_samples", rows)

    def _possible_devices(self, worker: Worker) -> list[Device]:
        if worker not in self._announced:
            with suppress(OSError):
                uuid = (self._control / f"gpu_{worker.rank}").read_text()
                # A write that has not finished must not pass for the start of another UUID.
                if uuid.count("-") >= 4 and (device := by_uuid(self._devices, uuid)):
                    self._announced[worker] = device
        return [self._announced[worker]] if worker in self._announced else self._candidates[worker]

    def _report(self) -> None:
        problems = self._problems + [
            f"GPU {device.index}: {error}"
            for device in self._devices
            for error in sorted(device.errors)
        ]
        if self._samples:
            status = "partial" if problems else "ok"
            details = [f"{self._samples:,} samples", *problems]
            if unknown := len(self._candidates.keys() - self._identified):
                details.append(
                    f"{unknown} worker(s) were seen on no GPU, so some samples have no rank "
                    "(NVML may know the workers under other process ids: use --pid=host)"
                )
        elif problems:
            status, details = "failed", problems
        else:
            hidden = "CUDA_VISIBLE_DEVICES hides every GPU from the workers: set it to their GPUs"
            status, details = "not_available", [self._unavailable or hidden]
        self._records.write(
            "instruments", instrument="nvml", status=status, detail="; ".join(details)
        )


def _environment(pid: int) -> Mapping[str, str]:
    try:
        return psutil.Process(pid).environ()
    except psutil.Error:
        return {}
