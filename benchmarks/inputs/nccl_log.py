"""A made-up NCCL log of a sharded training job: 200 MB of COLL and TUNING lines at scale 1."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_BYTES = 200_000_000
_HOSTS = 2
_GPUS_PER_HOST = 8
_WORLD = _HOSTS * _GPUS_PER_HOST
_LAYERS = 48
_TYPE_BYTES = {4: 8, 7: 4, 9: 2}


@dataclass
class _Rank:
    rank: int
    prefix: str
    heap: int
    buffers: int
    op_counts: dict[int, int] = field(default_factory=lambda: {_WORLD: 0, _GPUS_PER_HOST: 0})

    def comm(self, nranks: int) -> int:
        return self.heap + nranks * 0x1F4A30


def build(folder: Path, scale: float = 1.0, seed: int = 0) -> Path:
    rng = random.Random(seed)
    ranks = []
    for rank in range(_WORLD):
        host, device = divmod(rank, _GPUS_PER_HOST)
        pid = 210_000 + 7919 * host + device
        heap, buffers = 0x5500_0000_0000 + rng.getrandbits(36) * 16, 0x7F00_0000_0000
        ranks.append(_Rank(rank, f"gpu-{host:03}:{pid}:{pid} [{device}] NCCL INFO", heap, buffers))
    layers = [rng.randrange(1 << 10, 1 << 19) * 16 for _ in range(_LAYERS)]
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "nccl.log"
    with path.open("w") as file:
        written = file.write("".join(_start_up(ranks, rng)))
        while written < _BYTES * scale:
            for call in _step(layers, rng):
                written += file.write("".join(_lines(ranks, *call, rng)))
    return path


def _start_up(ranks: list[_Rank], rng: random.Random) -> Iterator[str]:
    world_id, *host_ids = (rng.getrandbits(64) for _ in range(1 + _HOSTS))
    for each in ranks:
        host, device = divmod(each.rank, _GPUS_PER_HOST)
        yield f"{each.prefix} NCCL version 2.27.5+cuda12.9\n"
        for nranks, comm_id in ((_WORLD, world_id), (_GPUS_PER_HOST, host_ids[host])):
            for event in ("START", "COMPLETE"):
                yield (
                    f"{each.prefix} ncclCommInitRankConfig comm {each.comm(nranks):#x} rank "
                    f"{each.rank % nranks} nranks {nranks} cudaDev {device} nvmlDev {device} "
                    f"busId {0x18000 * (device + 1):x} commId {comm_id:#x} - Init {event}\n"
                )


def _step(layers: list[int], rng: random.Random) -> Iterator[tuple[str, int, int, int]]:
    """Weights keep their sizes, while activations change with each batch's sequence length."""
    activations = rng.randrange(256, 8192) * 4096
    for weights in layers:
        yield "AllGather", weights, 9, _WORLD
        yield "AllReduce", activations, 9, _GPUS_PER_HOST
    for weights in reversed(layers):
        yield "AllReduce", activations, 9, _GPUS_PER_HOST
        yield "ReduceScatter", weights, 7, _WORLD
    yield "AllReduce", 1, 7, _WORLD
    yield "Broadcast", rng.randrange(1, 64), 4, _WORLD


def _lines(
    ranks: list[_Rank], name: str, count: int, datatype: int, nranks: int, rng: random.Random
) -> Iterator[str]:
    size = count * _TYPE_BYTES[datatype]
    protocol, channels = ("LL", 0) if size < 1 << 16 else ("SIMPLE", 15)
    for each in rng.sample(ranks, len(ranks)):
        send, receive = (each.buffers + rng.getrandbits(26) * 512 for _ in range(2))
        yield (
            f"{each.prefix} {name}: opCount {each.op_counts[nranks]:x} sendbuff {send:#x} "
            f"recvbuff {receive:#x} count {count} datatype {datatype} op 0 root 0 "
            f"comm {each.comm(nranks):#x} [nranks={nranks}] stream {each.heap + nranks * 0x90:#x}\n"
        )
        # Only work that crosses hosts advances it.
        each.op_counts[nranks] += nranks == _WORLD
        if each.rank % nranks == 0:
            yield (
                f"{each.prefix} {name}: {size} Bytes -> Algo RING proto {protocol} "
                f"channel{{Lo..Hi}}={{0..{channels}}}\n"
            )
