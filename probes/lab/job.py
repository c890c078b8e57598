"""A Gloo training job in one of three layouts, which follows the cue sheet named by its argument.

`ddp` is DistributedDataParallel. `grid` sums activations along rows of ranks and gradients along
columns. In `relay`, even ranks pass their activations to the next rank.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from cues import Cues
from torch import nn
from torch.profiler import record_function
from torch.utils.data import DataLoader

_CLONE_NEWNET = 0x40000000


class Samples:
    def __init__(self, cues: Cues) -> None:
        self._cues = cues
        self._features = torch.randn(cues.sheet["batch"] * 4, cues.sheet["width"])

    def __len__(self) -> int:
        return int(self._cues.sheet["batch"] * self._cues.sheet["steps"])

    def __getitems__(self, indices: Sequence[int]) -> Any:
        self._cues.play("fetch")
        return self._features[torch.tensor(indices) % len(self._features)]


def join(cues: Cues) -> None:
    """The store is reached first. Gloo's sockets are then opened in the rank's own namespace."""
    store, rank, world = next(dist.rendezvous("env://"))
    if namespaces := cues.sheet["namespaces"]:
        if ctypes.CDLL(None).setns(os.open(namespaces[rank], os.O_RDONLY), _CLONE_NEWNET):
            sys.exit("the network namespace could not be entered")
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    if cores := cues.sheet["cores"]:
        os.sched_setaffinity(0, cores[rank])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)


def own_group(rank: int, sets: list[list[int]]) -> Any:
    groups = [dist.new_group(members) for members in sets]
    return next(group for group, members in zip(groups, sets) if rank in members)


class Trainer:
    def __init__(self, cues: Cues) -> None:
        self.cues, self.layout = cues, cues.sheet["layout"]
        width, ranks = cues.sheet["width"], list(range(dist.get_world_size()))
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
        if self.layout == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.everyone = dist.new_group(ranks)
        self.row = self.column = None
        if self.layout == "grid" and len(ranks) > 2:
            self.row = own_group(cues.rank, [ranks[at : at + 2] for at in ranks[::2]])
            self.column = own_group(cues.rank, [ranks[::2], ranks[1::2]])

    def step(self, features: Any) -> None:
        first, second, third = self.cues.sheet["ranges"]
        with record_function(first):
            output = self.model(features)
            self.cues.play("forward")
        self.share(output.detach().clone())
        with record_function(second):
            loss = nn.functional.mse_loss(output, features)
            self.optimizer.zero_grad()
            loss.backward()
            self.cues.play("backward")
        if self.layout != "ddp":
            gradients = torch.cat([weight.grad.flatten() for weight in self.model.parameters()])
            dist.all_reduce(gradients, group=self.column)
        with record_function(third):
            self.cues.play("report")
            self.report(loss.item())
        self.optimizer.step()

    def share(self, activations: Any) -> None:
        rank = self.cues.rank
        if self.layout == "grid":
            dist.all_reduce(activations, group=self.row)
        elif self.layout == "relay" and rank % 2:
            dist.recv(activations, rank - 1)
        elif self.layout == "relay" and not self.cues.choice("share"):
            dist.send(activations, rank + 1)

    def report(self, loss: float) -> None:
        way = self.cues.choice("sums")
        length = {"longer": 512, "shorter": 128}.get(way or "", 256)
        sums = torch.full([length], loss, dtype=torch.float64 if way == "wider" else torch.float32)
        calls: list[Callable[[], Any]] = [
            lambda: dist.broadcast(sums, 0) if way == "spread" else dist.all_reduce(sums),
            lambda: dist.all_reduce(torch.ones(4), group=self.everyone),
        ]
        for call in {"backwards": calls[::-1], "second_only": calls[1:]}.get(way or "", calls):
            call()


def main() -> None:
    cues = Cues(sys.argv[1])
    join(cues)
    trainer = Trainer(cues)
    loader = DataLoader(Samples(cues), cues.sheet["batch"], collate_fn=lambda batch: batch)
    cues.play("start")
    for features in loader:
        trainer.step(features)
        cues.step += 1
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
