"""Workers for the collectors to watch, and reading back what they wrote."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from ranktrace.collect.ebpf import availability
from support.needs import missing, need_program

_availability = cache(availability)


def need_ebpf():
    need_program("bpftrace")
    if reason := _availability():
        pytest.skip(reason)


def installed_library(pattern, package):
    site = Path(importlib.util.find_spec("torch").origin).parents[1]
    return next(site.glob(f"nvidia/*/lib/{pattern}"), None) or missing(
        f"{package} is not installed"
    )


@contextmanager
def private_torch(site):
    """An environment whose torch has its own copies of the libraries that get probed.

    A uprobe belongs to a file, so on the installed ones it would slow every job on the machine.
    """
    torch = Path(importlib.util.find_spec("torch").origin).parent
    lib = site / "torch" / "lib"
    lib.mkdir(parents=True)
    for entry in torch.iterdir():
        if entry.name != "lib":
            (lib.parent / entry.name).symlink_to(entry)
    for entry in (torch / "lib").iterdir():
        if entry.name in ("libtorch_python.so", "libtorch_cpu.so"):
            shutil.copy(entry, lib)
        else:
            (lib / entry.name).symlink_to(entry)
    try:
        yield {"PYTHONPATH": str(site)}
    finally:
        shutil.rmtree(site)


@contextmanager
def running(command, env=None, **options):
    process = subprocess.Popen(command, env=os.environ | (env or {}), text=True, **options)
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def torchrun(script, *args):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    return [*launcher, str(script), *map(str, args)]


def wait_until(reached, seconds=240):
    deadline = time.monotonic() + seconds
    while not reached():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def rows(path, table):
    lines = Path(path).read_text().split("\n")[1:-1]
    return [row for name, row in map(json.loads, lines) if name == table]
