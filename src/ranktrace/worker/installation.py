"""Prints which torch, NCCL and CUDA this interpreter would load, without the cost of loading."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_PACKAGES = re.compile(r"(torch|nvidia_nccl\w*|nvidia_cuda_runtime\w*)-(.+)\.dist-info")
_LIBRARIES = ("libnccl.so.2", "librccl.so.1", "libcudart.so*", "libnccl-net*.so")
_SYSTEM_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")


def main(module: str = "") -> None:
    torch = importlib.util.find_spec("torch")
    software = {}
    if torch and torch.origin:
        build = Path(torch.origin).with_name("version.py").read_text(encoding="utf-8")
        software["torch_build"] = re.findall(
            r"(?m)^(?:__version__|cuda|hip|git_version)\b.*", build
        )
        software["packages"] = sorted(_packages())
        software["libraries"] = _libraries()
    # On a line of its own: a set-up command may have printed before us.
    print("\n" + json.dumps({"software": software, "module": _find(module) if module else None}))


def _packages() -> set[str]:
    folders = (Path(entry) for entry in sys.path if entry and Path(entry).is_dir())
    names = (path.name for folder in folders for path in folder.glob("*.dist-info"))
    return {name for name in names if _PACKAGES.fullmatch(name)}


def _libraries() -> list[str]:
    """Names and sizes, not places: moving an install must not repeat a launch."""
    folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), f"{sys.prefix}/lib"]
    folders += _SYSTEM_FOLDERS
    found = [Path(name) for name in re.split("[ :]", os.environ.get("LD_PRELOAD", "")) if name]
    for pattern in _LIBRARIES:
        matches = (path for name in folders if name for path in sorted(Path(name).glob(pattern)))
        found += list(matches)[:1]
    return [f"{path.resolve().name} {path.stat().st_size}" for path in found if path.is_file()]


def _find(module: str) -> str | None:
    """The file that `python -m` would run, without importing the packages on the way to it."""
    sys.path.insert(0, str(Path.cwd()))
    first, *rest = module.split(".")
    spec = importlib.util.find_spec(first)
    for name in [*rest, "__main__"]:
        if spec is None or not spec.submodule_search_locations:
            return spec.origin if spec and name == "__main__" else None
        # A namespace package's own path object would look its parent up among imported modules.
        folders = [str(Path(folder, name)) for folder in spec.submodule_search_locations]
        spec = PathFinder.find_spec(name, list(spec.submodule_search_locations))
        if spec and spec.submodule_search_locations:
            spec.submodule_search_locations = folders
    return spec.origin if spec else None
