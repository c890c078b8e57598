"""Made-up torch.profiler traces of a healthy data-parallel job, in the layout of 2025.

At scale 1, eight ranks come to about 251 MB. HolisticTraceAnalysis reads them too. It leaves out
the last step unless given `include_last_profiler_step`, and it trims each kernel to whole
microseconds, so its compute time is about 1% lower than ours and its idle time higher.
"""

from __future__ import annotations

import json
import random
from collections.abc import Iterator
from pathlib import Path

_STEPS = 23
_LAYERS = 60
_LAYERS_PER_BUCKET = 10
_BASE_NS = 1_751_410_836_000_000_000
_FIRST_STEP_NS = 5_000_000_000_000_000
_STEP_NS = 70_000_000
_BUCKET_ELEMENTS = 6_553_600
_COMPUTE_STREAM, _NCCL_STREAM = 7, 20

_ELEMENTWISE = (
    "void at::native::vectorized_elementwise_kernel<4, at::native::{0}<float>, "
    "std::array<char*, 3ul> >(int, at::native::{0}<float>, std::array<char*, 3ul>)"
)
# The operator that Python calls, those inside it, its kernel, and that kernel's nanoseconds.
_OPERATORS = (
    ("linear", ("t", "transpose", "as_strided", "addmm"), "ampere_sgemm_128x64_tn", 190_000),
    ("layer_norm", ("empty", "view", "native_layer_norm"), "vectorized_layer_norm_kernel", 45_000),
    ("gelu", ("empty_like", "empty_strided"), _ELEMENTWISE.format("GeluFunctor"), 35_000),
    ("matmul", ("reshape", "expand", "view", "bmm"), "ampere_sgemm_128x128_nn", 140_000),
    ("add", ("empty",), _ELEMENTWISE.format("CUDAFunctor_add"), 25_000),
)
_SHAPES = (
    '"Record function id": 0, "Sequence number": 4711, "Fwd thread id": 0, '
    '"Input type": ["float", "float"], "Input Dims": [[32, 512, 1024], [1024, 1024]]'
)
_OCCUPANCY = (
    '"queued": 0, "context": 1, "registers per thread": 96, "shared memory": 16384, '
    '"blocks per SM": 9.481482, "warps per SM": 37.925926, "grid": [8, 128, 1], '
    '"block": [128, 1, 1], "est. achieved occupancy %": 31'
)


def build(folder: Path, scale: float = 1.0, seed: int = 0, ranks: int = 8) -> None:
    """Write `rank_<r>.pt.trace.json` for each rank. `scale` multiplies the number of steps."""
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(ranks):
        trace = _Trace(rank, ranks, seed)
        with (folder / f"rank_{rank}.pt.trace.json").open("w") as file:
            file.write(trace.header())
            for step in range(max(2, round(_STEPS * scale))):
                file.writelines(trace.step(step))
            file.write(trace.footer())


def _us(nanoseconds: int) -> str:
    return f"{nanoseconds // 1000}.{nanoseconds % 1000:03d}"


class _Trace:
    def __init__(self, rank: int, ranks: int, seed: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._own = random.Random(f"{seed}/{rank}")
        self._shared = random.Random(seed)  # draws the same on every rank
        self._pid = self._tid = 41_000 + rank
        self._device = rank % 8
        self._ids = self._seq = self._host_ns = self._gpu_ns = 0

    def header(self) -> str:
        group = {
            "pg_name": "0",
            "pg_desc": "default_pg",
            "backend_config": "cuda:nccl",
            "pg_size": self._ranks,
            "ranks": list(range(self._ranks)),
        }
        job = {"backend": "nccl", "rank": self._rank, "world_size": self._ranks, "pg_count": 1}
        members = {
            "schemaVersion": 1,
            "deviceProperties": [{"id": n, "name": "NVIDIA A100-SXM4-80GB"} for n in range(8)],
            "distributedInfo": job | {"pg_config": [group], "nccl_version": "2.26.2"},
            "host_name": f"bench-node-{self._rank // 8}",
            "displayTimeUnit": "ms",
            "baseTimeNanoseconds": _BASE_NS,
        }
        lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in members.items())
        return f'{{\n{lines}  "traceEvents": [\n'

    def footer(self) -> str:
        return (
            '  {\n    "name": "Record Window End", "ph": "i", "s": "g",\n'
            f'    "pid": "", "tid": "", "ts": {_us(self._host_ns)}\n  }}\n  ],\n'
            f'  "traceName": "rank_{self._rank}.pt.trace.json"\n}}\n'
        )

    def step(self, number: int) -> Iterator[str]:
        began = _FIRST_STEP_NS + number * _STEP_NS
        self._tid, self._host_ns, self._gpu_ns = self._pid, began, began
        yield self._host("user_annotation", f"ProfilerStep#{number + 1}", began, _STEP_NS - 9_000)
        self._host_ns += 300_000
        copy = "Memcpy HtoD (Pinned -> Device)"
        yield from self._on_gpu("gpu_memcpy", copy, 400_000, '"context": 1, "bytes": 8388608')
        forward_began = self._host_ns
        for _ in range(_LAYERS):
            yield from self._layer(backward=False)
        yield self._host("user_annotation", "forward", forward_began, self._host_ns - forward_began)
        self._tid = self._pid + 1000
        for layer in range(1, _LAYERS + 1):
            yield from self._layer(backward=True)
            if layer % _LAYERS_PER_BUCKET == 0:
                ready = began + 800_000 + (_LAYERS + layer) * 450_000
                yield from self._all_reduce(ready)
        self._tid = self._pid
        wait_ns = began + _STEP_NS - 100_000 - self._host_ns
        yield self._host("cuda_runtime", "cudaDeviceSynchronize", self._host_ns, wait_ns)

    def _layer(self, *, backward: bool) -> Iterator[str]:
        for name, inner, kernel, kernel_ns in _OPERATORS:
            began = self._host_ns = self._host_ns + 4_000
            for each in inner:
                took = self._own.randrange(2_000, 9_000)
                yield self._host("cpu_op", f"aten::{each}", self._host_ns + 500, took, _SHAPES)
                self._host_ns += took + 1_000
            yield from self._on_gpu("kernel", kernel, kernel_ns, _OCCUPANCY)
            outer = f"{name.title().replace('_', '')}Backward0" if backward else f"aten::{name}"
            yield self._host("cpu_op", outer, began, self._host_ns - began, _SHAPES)

    def _all_reduce(self, ready_ns: int) -> Iterator[str]:
        """Every rank's kernel starts a little after `ready_ns`, and all end together."""
        self._seq += 1
        members = list(range(self._ranks))
        call = (
            f'"Collective name": "allreduce", "dtype": "Float", "Seq": {self._seq}, '
            f'"In msg nelems": {_BUCKET_ELEMENTS}, "Out msg nelems": {_BUCKET_ELEMENTS}, '
            f'"Group size": {self._ranks}, "In split size": "[]", "Out split size": "[]", '
            '"Process Group Name": "0", "Process Group Description": "default_pg", '
            f'"Process Group Ranks": "{members}"'
        )
        began = self._host_ns
        yield self._host("cpu_op", "c10d::allreduce_", began, 70_000, _SHAPES)
        yield self._host("cpu_op", "record_param_comms", began + 5_000, 60_000, call)
        yield self._host("user_annotation", "nccl:all_reduce", began + 10_000, 45_000)
        start = ready_ns + self._own.randrange(40_000)
        end = ready_ns + self._shared.randrange(900_000, 960_000) + self._own.randrange(3_000)
        kernel = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
        self._host_ns += 20_000
        yield from self._launch("kernel", kernel, _NCCL_STREAM, start, end, f"{_OCCUPANCY}, {call}")
        self._host_ns = began + 75_000

    def _on_gpu(self, category: str, name: str, typical_ns: int, args: str) -> Iterator[str]:
        start = max(self._gpu_ns + 1_500, self._host_ns + 12_000)
        self._gpu_ns = start + int(typical_ns * self._own.uniform(0.97, 1.03))
        return self._launch(category, name, _COMPUTE_STREAM, start, self._gpu_ns, args)

    def _launch(
        self, category: str, name: str, stream: int, start: int, end: int, args: str
    ) -> Iterator[str]:
        correlation = self._ids + 1
        link = f'"correlation": {correlation}'
        call = "cudaLaunchKernel" if category == "kernel" else "cudaMemcpyAsync"
        took = self._own.randrange(5_000, 9_000)
        yield self._host("cuda_runtime", call, self._host_ns, took, f'"cbid": 211, {link}')
        yield _flow("s", correlation, self._pid, self._tid, self._host_ns)
        args = f'"device": {self._device}, "stream": {stream}, {link}, {args}'
        yield self._event(category, name, self._device, stream, start, end - start, args)
        yield _flow("f", correlation, self._device, stream, start)
        self._host_ns += took + 1_000

    def _host(self, category: str, name: str, start: int, took: int, args: str = "") -> str:
        self._ids += 1
        args = args or '"Record function id": 0'
        return self._event(category, name, self._pid, self._tid, start, took, args)

    def _event(
        self, category: str, name: str, pid: int, tid: int, start: int, took: int, args: str
    ) -> str:
        return (
            f'  {{\n    "ph": "X", "cat": "{category}", "name": "{name}", '
            f'"pid": {pid}, "tid": {tid},\n    "ts": {_us(start)}, "dur": {_us(took)},\n'
            f'    "args": {{\n      "External id": {self._ids}, {args}\n    }}\n  }},\n'
        )


def _flow(phase: str, number: int, pid: int, tid: int, at: int) -> str:
    binding = ', "bp": "e"' if phase == "f" else ""
    return (
        f'  {{\n    "ph": "{phase}", "id": {number}, "pid": {pid}, "tid": {tid}, '
        f'"ts": {_us(at)},\n    "cat": "ac2g", "name": "ac2g"{binding}\n  }},\n'
    )
