"""A small DistributedDataParallel job: `torchrun --nproc-per-node 2 probes/train.py`.

It trains a two-layer classifier on synthetic data, with NCCL where every local rank has a GPU
and with Gloo otherwise. RANKTRACE_BACKEND=gloo or nccl overrides that choice.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

CLASSES = 10
BATCHES_PER_EPOCH = 32


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--steps", type=positive, default=20, help="optimizer steps")
    parser.add_argument("--width", type=positive, default=256, help="size of the hidden layer")
    parser.add_argument("--batch", type=positive, default=64, help="samples per rank and step")
    parser.add_argument("--workers", type=int, default=0, help="DataLoader processes per rank")
    return parser.parse_args()


def choose_backend() -> str:
    wanted = os.environ.get("RANKTRACE_BACKEND") or "auto"
    if wanted not in ("auto", "gloo", "nccl"):
        sys.exit(f"RANKTRACE_BACKEND is {wanted!r}: set it to gloo or nccl")
    if wanted == "gloo":
        return "gloo"
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    gpus = torch.cuda.device_count()
    if dist.is_nccl_available() and gpus >= ranks:
        return "nccl"
    if wanted == "nccl":
        sys.exit(f"NCCL needs a CUDA build of torch and {ranks} GPU(s); this node has {gpus}")
    return "gloo"


def batches(arguments: argparse.Namespace) -> Iterator[Any]:
    """Without end. The labels follow a linear rule, so the loss has something to fall to."""
    generator = torch.Generator().manual_seed(0)
    samples = arguments.batch * BATCHES_PER_EPOCH
    features = torch.randn(samples, arguments.width, generator=generator)
    labels = (features @ torch.randn(arguments.width, CLASSES, generator=generator)).argmax(dim=1)
    # Ranks share the stored samples, so that memory does not grow with the world size.
    dataset = torch.utils.data.ConcatDataset(
        [TensorDataset(features, labels)] * dist.get_world_size()
    )
    sampler = DistributedSampler(dataset)
    loader = DataLoader(
        dataset,
        batch_size=arguments.batch,
        sampler=sampler,
        num_workers=arguments.workers,
        persistent_workers=arguments.workers > 0,
    )
    for epoch in count():
        sampler.set_epoch(epoch)
        yield from loader


def train(arguments: argparse.Namespace, device: Any) -> None:
    torch.manual_seed(0)
    width = arguments.width
    layers = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, CLASSES))
    model = DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (features, labels) in enumerate(islice(batches(arguments), arguments.steps), 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step % 10 == 0 or step in (1, arguments.steps)):
            print(f"step {step} loss {loss.item():.4f}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    if "RANK" not in os.environ:
        sys.exit("start this script with torchrun")
    backend = choose_backend()
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    train(arguments, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
