"""A seeded Nsight Systems export of a node that trains with `emit_nvtx` on: 500 MB at scale 1.

It has the tables and columns that `nsys stats` needs for cuda_gpu_trace and nvtx_gpu_proj_trace.
"""

from __future__ import annotations

import random
import sqlite3
from collections import defaultdict
from contextlib import closing
from itertools import count
from pathlib import Path

RANKS = 8
_STEPS = 312
_LAYERS = 48
_ORIGIN_NS = 1_750_000_000_000_000_000
_MACHINE = 1 << 48
_FIRST_PID = 4100
_RANGE, _DOMAIN = 59, 75
_COMPUTE_STREAM, _NCCL_STREAM = 7, 20

_GPU = "start end deviceId contextId greenContextId streamId correlationId globalPid"
_TABLES = {
    "StringIds": "id value",
    "CUPTI_ACTIVITY_KIND_KERNEL": (
        f"{_GPU} demangledName shortName mangledName launchType cacheConfig registersPerThread "
        "gridX gridY gridZ blockX blockY blockZ staticSharedMemory dynamicSharedMemory "
        "localMemoryPerThread localMemoryTotal gridId sharedMemoryExecuted graphNodeId"
    ),
    "CUPTI_ACTIVITY_KIND_MEMCPY": f"{_GPU} bytes copyKind srcKind dstKind",
    "CUPTI_ACTIVITY_KIND_MEMSET": f"{_GPU} value bytes memKind",
    "CUPTI_ACTIVITY_KIND_RUNTIME": (
        "start end eventClass globalTid correlationId nameId returnValue callchainId"
    ),
    "NVTX_EVENTS": (
        "start end eventType rangeId category color text globalTid endGlobalTid textId domainId "
        "uint64Value int64Value doubleValue uint32Value int32Value floatValue jsonTextId jsonText"
    ),
    "TARGET_INFO_GPU": "vmId id name",
    "TARGET_INFO_SYSTEM_ENV": "globalVid name value",
    "TARGET_INFO_SESSION_START_TIME": "utcEpochNs",
    "ENUM_CUDA_MEMCPY_OPER": "id name label",
    "ENUM_CUDA_MEM_KIND": "id name label",
    "META_DATA_EXPORT": "name value",
}
_TEXT_COLUMNS = {"name", "label", "text", "jsonText"}
_OPERATORS = (
    ("aten::layer_norm", "aten::native_layer_norm", "vectorized_layer_norm_kernel", 30),
    ("aten::linear", "aten::addmm", "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", 310),
    ("aten::matmul", "aten::bmm", "sm90_xmma_gemm_bf16bf16_bf16f32_f32_nn_n", 120),
    ("aten::softmax", "aten::_softmax", "softmax_warp_forward", 45),
    ("aten::dropout", "aten::native_dropout", "fused_dropout_kernel_vec", 20),
    ("aten::gelu", None, "vectorized_elementwise_kernel", 25),
    ("aten::mul", None, "unrolled_elementwise_kernel", 12),
    ("aten::add", None, "elementwise_kernel", 14),
)

_Rows = dict[str, list[tuple[object, ...]]]


def build(folder: Path, scale: float = 1.0, seed: int = 0) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "node_0.sqlite"
    path.unlink(missing_ok=True)
    strings: dict[str, int] = defaultdict(count(1).__next__)
    rows: _Rows = defaultdict(list)
    workers = [_Worker(rank, rows, strings, seed) for rank in range(RANKS)]
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("PRAGMA synchronous = OFF")
        for table, columns in _TABLES.items():
            typed = ", ".join(f"[{name}] {_type(table, name)}" for name in columns.split())
            database.execute(f"CREATE TABLE {table} ({typed})")
        for step in range(max(1, round(_STEPS * scale))):
            _train_step(workers, step)
            _insert(database, rows)
        _describe(rows, strings)
        _insert(database, rows)
        database.commit()
    return path


def _type(table: str, column: str) -> str:
    if column in _TEXT_COLUMNS or (column == "value" and "MEMSET" not in table):
        return "TEXT"
    return "INTEGER PRIMARY KEY" if (table, column) == ("StringIds", "id") else "INTEGER"


def _insert(database: sqlite3.Connection, rows: _Rows) -> None:
    for table, pending in rows.items():
        if pending:
            given = _TABLES[table].split()[: len(pending[0])]
            names, marks = ",".join(f"[{name}]" for name in given), ",".join("?" * len(given))
            pending.sort(key=lambda row: row[:1])
            database.executemany(f"INSERT INTO {table} ({names}) VALUES ({marks})", pending)
            pending.clear()


def _describe(rows: _Rows, strings: dict[str, int]) -> None:
    rows["StringIds"] += [(number, text) for text, number in strings.items()]
    rows["TARGET_INFO_GPU"] += [(_MACHINE, gpu, "NVIDIA H100 80GB HBM3") for gpu in range(RANKS)]
    rows["TARGET_INFO_SYSTEM_ENV"].append((_MACHINE, "Hostname", "bench-gpu-017"))
    rows["TARGET_INFO_SESSION_START_TIME"].append((_ORIGIN_NS,))
    rows["ENUM_CUDA_MEMCPY_OPER"].append((1, "CUDA_MEMCPY_KIND_HTOD", "Host-to-Device"))
    rows["ENUM_CUDA_MEM_KIND"] += [(1, "PINNED", "Pinned"), (2, "DEVICE", "Device")]
    rows["META_DATA_EXPORT"] += [
        ("EXPORT_PRODUCT_VERSION", "2025.3.2.0"),
        ("EXPORT_SCHEMA_VERSION", "3.20.3"),
        ("EXPORT_CONFIG_TIME_SHIFT", "0"),
    ]


def _train_step(workers: list[_Worker], step: int) -> None:
    for worker in workers:
        worker.push(f"step {step}")
        worker.load_batch()
    for phase in ("forward", "backward"):
        for worker in workers:
            worker.push(phase)
        for layer in range(_LAYERS):
            for worker in workers:
                worker.layer(layer)
            if phase == "backward" and layer % 2:
                _all_reduce(workers)
        for worker in workers:
            worker.pop()
    for worker in workers:
        worker.pop()
        worker.synchronize()


def _all_reduce(workers: list[_Worker]) -> None:
    launches = [worker.launch_all_reduce() for worker in workers]
    done = max(start for start, _ in launches) + 450_000
    for worker, (start, correlation) in zip(workers, launches, strict=True):
        worker.finish_all_reduce(start, done, correlation)


class _Worker:
    def __init__(self, rank: int, rows: _Rows, strings: dict[str, int], seed: int) -> None:
        self._rank, self._rows, self._strings = rank, rows, strings
        self._random = random.Random(seed * RANKS + rank)
        self._process = _MACHINE | (_FIRST_PID + rank) << 24
        self._thread = self._process | _FIRST_PID + rank
        self._now = self._gpu_free = self._nccl_free = 2_000_000_000
        self._correlations, self._operators = count(1), count(1)
        self._open: list[tuple[int, str]] = []
        self._event(self._now, None, _DOMAIN, "NCCL", 1)

    def push(self, name: str) -> None:
        self._open.append((self._tick(), name))

    def pop(self, domain: int = 0) -> None:
        start, name = self._open.pop()
        self._event(start, self._tick(), _RANGE, name, domain)

    def load_batch(self) -> None:
        copy = self._enqueue("cudaMemcpyAsync_v3020", 90)
        self._rows["CUPTI_ACTIVITY_KIND_MEMCPY"].append((*copy, 4 << 20, 1, 1, 2))
        memset = self._enqueue("cudaMemsetAsync_v3020", 2)
        self._rows["CUPTI_ACTIVITY_KIND_MEMSET"].append((*memset, 0, 4096, 2))

    def layer(self, layer: int) -> None:
        self.push(f"layers.{layer}")
        for outer, inner, kernel, microseconds in _OPERATORS:
            names = [outer, inner] if inner else [outer]
            for name in names:
                self.push(f"{name}, op_id = {next(self._operators)}")
            signature = (
                f"void at::native::{kernel}<(int){layer % 12}, c10::BFloat16, float, (bool)0, "
                "at::detail::Array<char *, (int)3>>(int, T2, const T1 *, const T1 *, T3 *)"
            )
            self._kernel(self._enqueue("cudaLaunchKernel_v7000", microseconds), signature, kernel)
            for _ in names:
                self.pop()
        self.pop()

    def launch_all_reduce(self) -> tuple[int, int]:
        self.push(f"nccl:all_reduce, op_id = {next(self._operators)}")
        self.push("ncclAllReduce")
        self._call("cudaStreamWaitEvent_v3020")
        correlation = self._call("cuLaunchKernelEx")
        self.pop(domain=1)
        self.pop()
        return max(self._now, self._gpu_free, self._nccl_free) + 3000, correlation

    def finish_all_reduce(self, start: int, done: int, correlation: int) -> None:
        self._nccl_free = done + self._random.randrange(2000)
        name = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"
        placed = self._placed(start, self._nccl_free, _NCCL_STREAM, correlation)
        self._kernel(placed, f"{name}(ncclDevKernelArgsStorage<(unsigned long)4096>)", name)

    def synchronize(self) -> None:
        self._now = self._gpu_free = max(self._now, self._gpu_free, self._nccl_free)

    def _tick(self) -> int:
        self._now += 500 + self._random.getrandbits(12)
        return self._now

    def _call(self, name: str) -> int:
        correlation = next(self._correlations)
        call = (self._tick(), self._tick(), 0, self._thread, correlation, self._strings[name], 0)
        self._rows["CUPTI_ACTIVITY_KIND_RUNTIME"].append(call)
        return correlation

    def _enqueue(self, call: str, microseconds: int) -> tuple[object, ...]:
        correlation = self._call(call)
        start = max(self._now, self._gpu_free) + 1000 + self._random.getrandbits(9)
        self._gpu_free = start + microseconds * (970 + self._random.getrandbits(6))
        return self._placed(start, self._gpu_free, _COMPUTE_STREAM, correlation)

    def _placed(self, start: int, end: int, stream: int, correlation: int) -> tuple[object, ...]:
        return start, end, self._rank, 1, None, stream, correlation, self._process

    def _kernel(self, placed: tuple[object, ...], name: str, short: str) -> None:
        names = self._strings[name], self._strings[short], self._strings[name]
        shape = 1, 1, 168, 4096, 1, 1, 128, 1, 1, 0, 49152, 0, 242_221_056, placed[6], 65536
        self._rows["CUPTI_ACTIVITY_KIND_KERNEL"].append((*placed, *names, *shape))

    def _event(self, start: int, end: int | None, kind: int, name: str, domain: int) -> None:
        # NCCL registers its ranges' names; torch passes them as text.
        registered = domain and kind == _RANGE
        text, text_id = (None, self._strings[name]) if registered else (name, None)
        self._rows["NVTX_EVENTS"].append(
            (start, end, kind, None, None, None, text, self._thread, None, text_id, domain)
        )
