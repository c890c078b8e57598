"""One process training a two-layer model, with a few named ranges: a trace to practise on."""

from __future__ import annotations

import sys

import torch
from cues import Cues
from torch import nn
from torch.profiler import record_function


def main() -> None:
    cues = Cues(sys.argv[1])
    width, batch = cues.sheet["width"], cues.sheet["batch"]
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    cues.play("start")
    for step in range(cues.sheet["steps"]):
        cues.step = step
        with record_function("data_loading"):
            cues.play("fetch")
            features, targets = torch.randn(batch, width), torch.randn(batch, width)
        with record_function("forward"):
            loss = nn.functional.mse_loss(model(features), targets)
            cues.play("forward")
        optimizer.zero_grad()
        loss.backward()
        with record_function("metrics"):
            loss.item()
            cues.play("report")
        if cues.choice("aside"):
            with record_function("mystery"):
                cues.play("aside")
        optimizer.step()


if __name__ == "__main__":
    main()
