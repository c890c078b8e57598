"""The `ebpf` instrument."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from ranktrace.collect.collector import Worker
from ranktrace.collect.ebpf.bpftrace import Bpftrace, UnavailableError
from ranktrace.collect.ebpf.kernel import check_return_probes_are_safe
from ranktrace.collect.ebpf.libraries import Libraries
from ranktrace.collect.ebpf.pairing import Call, Pairing
from ranktrace.collect.ebpf.probes import DEFAULT_OPERATORS, Probe, families
from ranktrace.collect.ebpf.program import FAMILIES, write_program
from ranktrace.collect.ebpf.spans import span_of
from ranktrace.worker.records import RecordFile

# For each worker and family, so that a storm of operators leaves room for the collectives.
MAX_CALLS = 100_000
# A CPU build of torch has neither, which is no fault.
_ONLY_WITH_GPUS = ("nccl", "cuda")


class EbpfCollector:
    def __init__(self, options: Mapping[str, Any], folder: Path, records: RecordFile) -> None:
        operators = options.get("operators")
        self._families = families(
            DEFAULT_OPERATORS if operators is None else operators, bool(options.get("python_calls"))
        )
        self._records = records
        self._tracer = Bpftrace(folder, self._consume)
        self._pairing = Pairing([], 0)
        self._recording = False
        self._ranks: dict[int, int | None] = {}
        self._written: Counter[tuple[int, str]] = Counter()
        self._notes: list[str] = []
        self._problems: list[str] = []

    def start(self, workers: Sequence[Worker]) -> None:
        self._ranks = {worker.pid: worker.rank for worker in workers}
        libraries = Libraries()
        try:
            for worker in workers:
                check_return_probes_are_safe(worker.pid)
            probes = self._find_probes(libraries)
            self._pairing = Pairing(probes, 2 * MAX_CALLS)
            program = write_program(probes, self._ranks, 2 * MAX_CALLS)
            self._tracer.start(program, probes)
            self._recording = True
        except UnavailableError as error:
            self._report("not_available", [str(error)])
        finally:
            libraries.close()
            if not self._recording:
                self._tracer.stop()

    def stop(self) -> None:
        if not self._recording:
            return
        self._recording = False
        if problem := self._tracer.stop():
            self._problems.append(problem)
        self._write(self._pairing.finish(self._tracer.totals))
        lost = self._pairing.lost
        if lost:
            self._problems.append("calls came faster than they were read: probe fewer operators")
        full = {FAMILIES[family] for _, family in self._pairing.exhausted}
        full |= {family for (_, family), count in self._written.items() if count == MAX_CALLS}
        self._problems += (
            f"recording of {self._families[family].title} ended at the limit of "
            f"{MAX_CALLS:,} calls a worker: record a shorter time"
            for family in sorted(full)
        )
        counts = f"{self._written.total():,} calls recorded, {lost:,} events lost"
        self._report("partial" if self._problems else "ok", [counts, *self._problems, *self._notes])

    def _find_probes(self, libraries: Libraries) -> list[Probe]:
        probes: dict[tuple[int, int], Probe] = {}
        for name, family in self._families.items():
            files = {file for pid in self._ranks for file in self._files(libraries, pid, name)}
            found = [probe for file in sorted(files) for probe in family.find(file)]
            # Aliases of one function get one probe.
            probes |= {(probe.descriptor, probe.symbol.address): probe for probe in found}
            if not files:
                where = self._notes if name in _ONLY_WITH_GPUS else self._problems
                where.append(f"the workers have no library with {family.title}")
            elif absent := family.absent(found):
                self._problems.append(f"no symbol in {family.title} for {', '.join(absent)}")
        if not probes:
            raise UnavailableError(
                "; ".join(["nothing to probe", *self._problems, "has the job imported torch yet?"])
            )
        return list(probes.values())

    def _files(self, libraries: Libraries, pid: int, family: str) -> list[int]:
        try:
            return libraries.of_process(pid, family)
        except (PermissionError, psutil.AccessDenied):
            raise UnavailableError("the workers belong to another user: run as root") from None
        except (OSError, psutil.Error):
            self._problems.append("a worker had ended before its probes were attached")
            return []

    def _consume(self, lines: list[bytes], now_ns: int) -> None:
        self._write(self._pairing.feed(lines, now_ns))

    def _write(self, calls: Sequence[Call]) -> None:
        rows = []
        for call in calls:
            if self._written[key := (call.pid, call.probe.family)] < MAX_CALLS:
                self._written[key] += 1
                row = span_of(call, self._tracer.unix_offset_ns)
                rows.append(row | {"rank": self._ranks[call.pid]})
        self._records.write_many("spans", rows)

    def _report(self, status: str, details: Sequence[str]) -> None:
        detail = "; ".join(dict.fromkeys(details))
        self._records.write("instruments", instrument="ebpf", status=status, detail=detail)
