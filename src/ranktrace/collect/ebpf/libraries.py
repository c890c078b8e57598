"""The shared objects that a process has loaded, or will load from its own installation."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# torch links NCCL and the CUDA runtime either dynamically or into its own CUDA libraries.
_FILE_NAMES = {
    "nccl": r"lib[nr]ccl\b.*\.so.*|libtorch_cuda\.so",
    "cuda": r"libcudart\b.*\.so.*|libtorch_cuda\.so|libc10_cuda\.so",
    "gloo": r"libtorch_cpu\.so",
    "operator": r"libtorch_python\.so",
    "python": r"libpython3.*\.so.*",
}
_LOADED_LATER = {"nccl": "libnccl.so*", "cuda": "libcudart.so*"}
_DELETED = " (deleted)"


class Libraries:
    """Open files, one for each inode: a uprobe belongs to the file, whoever has it mapped.

    bpftrace is handed the descriptors, so no path has to be valid in its mount namespace or
    to be quoted in its language.
    """

    def __init__(self) -> None:
        self._descriptors: dict[tuple[int, int], int] = {}

    def of_process(self, pid: int, family: str) -> list[int]:
        """Descriptors of the files that can hold this family's functions."""
        mapped = _mapped_files(pid)
        paths = [
            where for path, where in mapped.items() if re.fullmatch(_FILE_NAMES[family], path.name)
        ]
        if family == "python":
            paths.append(Path(f"/proc/{pid}/exe"))
        pattern = _LOADED_LATER.get(family)
        if pattern and not any(path.match(pattern) for path in mapped):
            installed = (sorted(folder.glob(pattern)) for folder in _search_path(pid, mapped))
            paths += next(filter(None, installed), [])
        descriptors = set()
        for path in paths:
            with suppress(OSError):
                descriptors.add(self._open(path))
        return sorted(descriptors)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def _open(self, path: Path) -> int:
        status = path.stat()
        inode = (status.st_dev, status.st_ino)
        if inode not in self._descriptors:
            self._descriptors[inode] = os.open(path, os.O_RDONLY)
        return self._descriptors[inode]


def _mapped_files(pid: int) -> dict[Path, Path]:
    """Each file's path as the process knows it, and one under which we can open it."""
    files = {}
    for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
        fields = line.split(maxsplit=5)
        if len(fields) < 6 or "x" not in fields[1] or not fields[5].startswith("/"):
            continue
        path = Path(fields[5].removesuffix(_DELETED))
        if fields[5].endswith(_DELETED):  # upgraded under a running job
            span = "-".join(f"{int(end, 16):x}" for end in fields[0].split("-"))
            files[path] = Path(f"/proc/{pid}/map_files/{span}")
        else:
            files[path] = _inside(pid, path)
    return files


def _search_path(pid: int, mapped: dict[Path, Path]) -> Iterator[Path]:
    process = psutil.Process(pid)
    for folder in process.environ().get("LD_LIBRARY_PATH", "").split(":"):
        if folder.startswith("/"):
            yield _inside(pid, Path(folder))
    for path in mapped:
        if path.match("torch/lib/libtorch_cpu.so"):
            yield _inside(pid, path.parent)
            yield from sorted(_inside(pid, path.parents[2]).glob("nvidia/*/lib"))
    # The command's first word names a virtual environment, where the executable does not.
    for interpreter in (*process.cmdline()[:1], process.exe()):
        if interpreter.startswith("/"):
            prefix = _inside(pid, Path(interpreter).parent.parent)
            yield from sorted(prefix.glob("lib/python3*/*-packages/nvidia/*/lib"))
            yield prefix / "lib"


def _inside(pid: int, path: Path) -> Path:
    return Path(f"/proc/{pid}/root{path}")
