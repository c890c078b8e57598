"""Made-up Nsight Systems exports, and the real nsys as an oracle."""

import csv
import io
import sqlite3
import subprocess
from contextlib import closing

ORIGIN = 1_760_000_000_123_456_789
ALL_REDUCE = (
    "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<(unsigned long)4096>)"
)

_GPU = "start end deviceId contextId greenContextId streamId correlationId globalPid"
_COLUMNS = {
    "CUPTI_ACTIVITY_KIND_KERNEL": f"{_GPU} demangledName shortName mangledName gridX gridY gridZ blockX blockY blockZ registersPerThread staticSharedMemory dynamicSharedMemory",
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{_GPU} bytes copyKind srcKind dstKind",
    "CUPTI_ACTIVITY_KIND_RUNTIME": "start end globalTid correlationId nameId",
    "NVTX_EVENTS": "start end eventType text globalTid endGlobalTid textId domainId",
}


def thread(pid, tid=None):
    return 1 << 48 | pid << 24 | (pid if tid is None else tid)


class Export:
    """Like the real thing, it has only the tables that were given rows."""

    def __init__(self, origin=ORIGIN, host="gpu-node-7"):
        self.tables = {}
        self._correlations = {}
        self._strings = {}
        self.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=origin)
        self.add("TARGET_INFO_SYSTEM_ENV", name="Hostname", value=host)
        self.add("META_DATA_EXPORT", name="EXPORT_SCHEMA_VERSION", value="3.20.3")
        self.add("ENUM_CUDA_MEMCPY_OPER", id=1, label="Host-to-Device")
        self.add("ENUM_CUDA_MEM_KIND", id=1, label="Pinned")
        for device in range(4):
            self.add("TARGET_INFO_GPU", id=device, name="NVIDIA L4")
        self.string("cudaLaunchKernel")

    def add(self, table, **row):
        self.tables.setdefault(table, []).append(
            dict.fromkeys(_COLUMNS.get(table, "").split()) | row
        )
        return self

    def string(self, text):
        if text not in self._strings:
            self._strings[text] = len(self._strings) + 1
            self.add("StringIds", id=self._strings[text], value=text)
        return self._strings[text]

    def call(self, start, end, correlation, pid=10, tid=None):
        return self.add(
            "CUPTI_ACTIVITY_KIND_RUNTIME",
            start=start,
            end=end,
            globalTid=thread(pid, tid),
            correlationId=correlation,
            nameId=1,
        )

    def _work(self, start, end, launch, pid, tid, device):
        correlation = self._correlations[pid] = self._correlations.get(pid, 0) + 1
        if launch:
            self.call(*launch, correlation, pid, tid)
        return {
            "start": start,
            "end": end,
            "deviceId": device,
            "contextId": 1,
            "streamId": 7,
            "correlationId": correlation,
            "globalPid": thread(pid, 0),
        }

    def kernel(self, start, end, name="gemm", launch=None, pid=10, tid=None, device=0):
        names = dict.fromkeys(("demangledName", "shortName", "mangledName"), self.string(name))
        shape = {f"{part}{axis}": 1 for part in ("grid", "block") for axis in "XYZ"}
        return self.add(
            "CUPTI_ACTIVITY_KIND_KERNEL",
            **self._work(start, end, launch, pid, tid, device),
            **names,
            **shape,
        )

    def copy(self, start, end, launch=None, pid=10, tid=None, device=0):
        return self.add(
            "CUPTI_ACTIVITY_KIND_MEMCPY",
            **self._work(start, end, launch, pid, tid, device),
            bytes=4,
            copyKind=1,
        )

    def range(self, start, end, name, pid=10, tid=None, **more):
        row = {"eventType": 59, "domainId": 0, "text": name, "globalTid": thread(pid, tid)}
        return self.add("NVTX_EVENTS", start=start, end=end, **row | more)

    def environment(self, command="python", **variables):
        self.add("META_DATA_CAPTURE", name="PROCESS_0:COMMAND", value=command)
        for name, value in variables.items():
            self.add(
                "META_DATA_CAPTURE",
                name="PROCESS_0:ENVIRONMENT_VARIABLE",
                value=f'{name}="{value}"',
            )
        return self

    def save(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path)) as database, database:
            for table, rows in self.tables.items():
                database.execute(
                    f"CREATE TABLE {table} ({', '.join(f'[{name}]' for name in rows[0])})"
                )
                marks = ", ".join(f":{name}" for name in rows[0])
                database.executemany(f"INSERT INTO {table} VALUES ({marks})", rows)
        return path


def two_rank_probe(delay=0, origin=ORIGIN):
    """Ranks 5 and 4 on devices 0 and 1. Each also has a kernel whose launch was not captured."""
    export = Export(origin)
    for pid, rank, device in ((10, 5, 0), (11, 4, 1)):
        place = {"pid": pid, "device": device}
        export.kernel(delay + 500 + pid, delay + 900 + pid, "early", **place)
        for call in range(6):
            at = delay + 1_234_567 * (call + 1) + 1013 * pid
            export.range(
                at, at + 9000, f"probe/all_reduce/float32/4096/call={call}/rank={rank}", pid
            )
            export.kernel(
                at + 20_000,
                at + 61_111 + call + delay % 97,
                ALL_REDUCE,
                (at + 100, at + 400),
                **place,
            )
            export.copy(at + 70_000, at + 70_777, (at + 500, at + 600), **place)
    return export


def run_stats(nsys, database, *reports, options=("--format", "csv")):
    command = [nsys, "stats", *options, *(f"--report={report}" for report in reports), database]
    return subprocess.run(command, capture_output=True, check=True, text=True, timeout=600).stdout


def nsys_projection(nsys, database):
    """(name with its domain, start, duration, pid, tid), sorted."""
    text = run_stats(nsys, database, "nvtx_gpu_proj_trace", options=("--format", "csv", "-q"))
    columns = ("Projected Start (ns)", "Projected Duration (ns)", "PID", "TID")
    rows = csv.DictReader(io.StringIO(text.strip()))
    return sorted((row["Name"], *(int(row[name]) for name in columns)) for row in rows)


def our_projection(tables):
    rows = tables.get("nvtx_range_summary").filter("projected")
    columns = rows.select("domain", "range", "start_ns", "duration_ns", "pid", "tid").rows()
    return sorted((f"{domain or ''}:{name or ''}", *rest) for domain, name, *rest in columns)
