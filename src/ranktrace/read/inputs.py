"""Reading a job's files into one folder of tables, in parallel, and each only once."""

from __future__ import annotations

import multiprocessing
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import msgspec

from ranktrace.errors import RanktraceError
from ranktrace.files import STAGE_CODE, code_digest, digest, write_whole
from ranktrace.read import read_source
from ranktrace.read.discover import discover
from ranktrace.read.source import Outcome, Source
from ranktrace.store import TableWriter

_INDEX = "index.json"
# Starting the pool costs about as much as reading this much.
_PARALLEL_FROM_BYTES = 24 << 20
_TYPICAL_COMPRESSION = 12
# Each process can hold a few hundred MB, and login nodes are shared.
_MOST_PROCESSES = 16

Progress = Callable[[int, int], object]


class ReadFile(msgspec.Struct):
    name: str
    fingerprint: str
    outcome: Outcome
    parts: list[str]


_Task = tuple[Source, str, Path, int]


def read_inputs(
    paths: Iterable[Path],
    folder: Path,
    *,
    leave_out: Iterable[Path] = (),
    progress: Progress = lambda done, total: None,
) -> list[ReadFile]:
    """Replace `folder` by the tables of these files, reusing those it holds of unchanged ones."""
    sources = discover(paths, [folder, *leave_out])
    earlier = _load_index(folder)
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    code = code_digest(*STAGE_CODE["read"])
    done: dict[str, ReadFile] = {}
    tasks: list[_Task] = []
    for position, source in enumerate(sources):
        fingerprint = _fingerprint(source, code)
        known = earlier.get(fingerprint)
        # A failure can be mended without touching the file: by installing nsys, say.
        if known and known.outcome.status != "failed":
            done[source.name] = _reuse(known, folder, draft, position)
        else:
            tasks.append((source, fingerprint, draft, position))
    progress(len(done), len(sources))
    for file in _read_all(tasks):
        done[file.name] = file
        progress(len(done), len(sources))
    files = [done[source.name] for source in sources]
    with TableWriter(draft, "all") as out:
        out.write_rows("inputs", ({"name": file.name, **vars(file.outcome)} for file in files))
    write_whole(draft / _INDEX, msgspec.json.encode(files))
    (folder / _INDEX).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
    return files


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _fingerprint(source: Source, code: str) -> str:
    stat = source.path.stat()
    facts = (code, source.name, source.path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return digest(map(str, facts))


def _load_index(folder: Path) -> dict[str, ReadFile]:
    try:
        files = msgspec.json.decode((folder / _INDEX).read_bytes(), type=list[ReadFile])
    except (OSError, msgspec.DecodeError):
        return {}
    present = {path.name for path in folder.iterdir()}
    return {file.fingerprint: file for file in files if present.issuperset(file.parts)}


def _reuse(file: ReadFile, folder: Path, draft: Path, position: int) -> ReadFile:
    parts = []
    for number, part in enumerate(file.parts):
        parts.append(f"{part.partition('.')[0]}.{position:07d}-{number:06d}.parquet")
        try:
            (draft / parts[-1]).hardlink_to(folder / part)
        except OSError:
            shutil.copyfile(folder / part, draft / parts[-1])
    return msgspec.structs.replace(file, parts=parts)


def _read_all(tasks: Sequence[_Task]) -> Iterator[ReadFile]:
    weight = sum(
        source.path.stat().st_size
        * (_TYPICAL_COMPRESSION if source.path.suffix in (".gz", ".xz") else 1)
        for source, *_ in tasks
    )
    processes = min(usable_cores(), len(tasks), _MOST_PROCESSES)
    if processes < 2 or weight < _PARALLEL_FROM_BYTES:
        yield from map(_read_one, tasks)
        return
    # Not fork: polars' thread pool does not survive it.
    pool = ProcessPoolExecutor(processes, mp_context=multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_read_one, tasks, chunksize=max(1, len(tasks) // (processes * 32)))
    except BrokenProcessPool:
        raise RanktraceError(
            "a reading process was killed, most likely for lack of memory: "
            "give the command more memory or fewer cores"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _read_one(task: _Task) -> ReadFile:
    source, fingerprint, folder, position = task
    out = TableWriter(folder, f"{position:07d}", file=source.name)
    # A copy, so that the head it caches is freed with it.
    outcome = read_source(Source(source.path, source.name), out)
    out.flush()
    if outcome.status == "failed":
        while out.written:
            out.written.pop().unlink(missing_ok=True)
    return ReadFile(source.name, fingerprint, outcome, [path.name for path in out.written])
