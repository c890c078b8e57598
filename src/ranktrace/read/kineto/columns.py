"""Batches of events as frames, with times as the file counts them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import polars as pl

from ranktrace.ops import COLLECTIVE_KERNEL_PATTERN
from ranktrace.read.kineto.lenient import parse_event
from ranktrace.read.kineto.stream import Event

# The capitalized spellings are those of 2021.
_HOST_KINDS = {
    "cpu_op": "operator",
    "Operator": "operator",
    "user_annotation": "annotation",
    "python_function": "python",
}
_RUNTIME = ("cuda_runtime", "cuda_driver", "xpu_runtime", "Runtime")
_GPU_KINDS = {
    "kernel": "kernel",
    "Kernel": "kernel",
    "gpu_memcpy": "copy",
    "gpu_memset": "copy",
    "Memcpy": "copy",
    "Memset": "copy",
}
_MEMORY = "[memory]"

RECORD = "record_param_comms"
BACKEND_CALL = r"^(?:nccl|gloo|xccl|ncclx|rccl|hccl|ucc|mpi):[A-Za-z_]"
# RCCL hands some collectives to MSCCL's kernels.
_COLLECTIVE_KERNEL = f"{COLLECTIVE_KERNEL_PATTERN}|mscclKernel"
_LATEST_NS = 1 << 62


class _Ids(msgspec.Struct, gc=False):
    correlation: Any = None
    device: Any = None
    stream: Any = None
    bytes: Any = None


class _Owner(msgspec.Struct, gc=False):
    """What merging tools add to every event."""

    rank: Any = None
    pid_raw: Any = None


class _Memory(msgspec.Struct, gc=False):
    device_type: Any = msgspec.field(default=None, name="Device Type")
    device: Any = msgspec.field(default=None, name="Device Id")
    allocated: Any = msgspec.field(default=None, name="Total Allocated")
    reserved: Any = msgspec.field(default=None, name="Total Reserved")


def to_frames(events: list[Event], ranked: bool) -> dict[str, pl.DataFrame]:
    """Frames named host, runtime, gpu and memory. A time that cannot be right is null."""
    host: list[Event] = []
    runtime: list[Event] = []
    gpu: list[Event] = []
    instants: list[Event] = []
    lists: dict[str | None, list[Event]] = {"cpu_instant_event": instants}
    for categories, chosen in ((_HOST_KINDS, host), (_RUNTIME, runtime), (_GPU_KINDS, gpu)):
        lists.update(dict.fromkeys(categories, chosen))
    for event in events:
        if event.cat in lists and (event.ph == "X" or event.name == _MEMORY):
            lists[event.cat].append(event)
    memory = [event for event in instants if event.name == _MEMORY]
    builders = (
        ("host", _host, host),
        ("runtime", _runtime, runtime),
        ("gpu", _gpu, gpu),
        ("memory", _memory, memory),
    )
    return {name: build(found, _timed(found, ranked)) for name, build, found in builders if found}


def _host(events: list[Event], frame: pl.DataFrame) -> pl.DataFrame:
    name = frame["name"]
    is_call = (name == RECORD) | name.str.contains(BACKEND_CALL)
    return frame.with_columns(_kinds(events, _HOST_KINDS), _args_where(events, is_call))


def _runtime(events: list[Event], frame: pl.DataFrame) -> pl.DataFrame:
    ids = _decode_args(events, _Ids)
    return frame.with_columns(correlation=_integers([each.correlation for each in ids]))


def _gpu(events: list[Event], frame: pl.DataFrame) -> pl.DataFrame:
    ids = _decode_args(events, _Ids)
    kind = _kinds(events, _GPU_KINDS)
    is_collective = (kind == "kernel") & frame["name"].str.contains(_COLLECTIVE_KERNEL)
    return frame.with_columns(
        kind,
        _args_where(events, is_collective),
        is_collective=is_collective,
        correlation=_integers([each.correlation for each in ids]),
        device=_integers([each.device for each in ids]).fill_null(frame["pid"]),
        stream=_integers([each.stream for each in ids]).fill_null(frame["tid"]),
        bytes=_integers([each.bytes for each in ids]),
    ).drop("pid", "tid")


def _memory(events: list[Event], frame: pl.DataFrame) -> pl.DataFrame:
    totals = _decode_args(events, _Memory)
    return frame.with_columns(
        duration_ns=pl.lit(0, pl.Int64),
        device=_integers([each.device if each.device_type else None for each in totals]),
        allocated_bytes=_integers([each.allocated for each in totals]),
        reserved_bytes=_integers([each.reserved for each in totals]),
    )


def _timed(events: list[Event], ranked: bool) -> pl.DataFrame:
    pid = _integers([event.pid for event in events])
    rank = pl.Series(dtype=pl.Int64).extend_constant(None, len(events))
    if ranked:
        owners = _decode_args(events, _Owner)
        rank = _integers([owner.rank for owner in owners])
        pid = _integers([owner.pid_raw for owner in owners]).fill_null(pid)
    return pl.DataFrame(
        {
            "rank": rank,
            "name": pl.Series([event.name for event in events], dtype=pl.String),
            "pid": pid,
            "tid": _integers([event.tid for event in events]),
            "start_ns": _starts_ns(events),
            "duration_ns": _durations_ns(events),
        }
    )


def _starts_ns(events: list[Event]) -> pl.Series:
    joined = b"\0".join([event.ts for event in events]).decode(errors="replace")
    text = pl.Series([joined.replace('"', "")]).str.split("\0").explode()
    nanoseconds = text.cast(pl.Decimal(38, 3), strict=False).to_physical()
    return _within(nanoseconds.cast(pl.Int64, strict=False), -_LATEST_NS)


def _durations_ns(events: list[Event]) -> pl.Series:
    # A double holds three decimals of up to a month of microseconds exactly enough to round.
    microseconds = pl.Series([event.dur for event in events], dtype=pl.Float64, strict=False)
    return _within((microseconds * 1000).round().cast(pl.Int64, strict=False), 0)


def _within(times: pl.Series, lowest: int) -> pl.Series:
    return times.set((times < lowest) | (times >= _LATEST_NS), None)


def _kinds(events: list[Event], kinds: dict[str, str]) -> pl.Series:
    return pl.Series("kind", [kinds[event.cat or ""] for event in events], dtype=pl.String)


def _args_where(events: list[Event], wanted: pl.Series) -> pl.Series:
    args: list[bytes | None] = [None] * len(events)
    for index in wanted.arg_true().to_list():
        args[index] = bytes(events[index].args)
    return pl.Series("args", args, dtype=pl.Binary)


def _integers(values: Sequence[Any]) -> pl.Series:
    try:
        return pl.Series(values, dtype=pl.Int64)
    except (TypeError, OverflowError):
        return pl.Series([_integer(value) for value in values], dtype=pl.Int64)


def _integer(value: object) -> int | None:
    """Old traces have "25772" and "stream 7" for 25772 and 7."""
    found = re.fullmatch(r"(?:[A-Za-z]+ )?(-?\d{1,18})(?:\.0)?", str(value))
    return int(found[1]) if found else None


def _decode_args(events: list[Event], kind: Any) -> list[Any]:
    try:
        listed = b"[%b]" % b",".join([event.args for event in events])
        return msgspec.json.decode(listed, type=list[kind])
    except ValueError:
        return [decode_args(bytes(event.args), kind) for event in events]


def decode_args(args: bytes, kind: Any) -> Any:
    """`kind` is a struct whose fields all have defaults and take any value."""
    try:
        return msgspec.json.decode(args, type=kind)
    except ValueError:
        pass
    try:
        return msgspec.convert(parse_event(args.decode(errors="replace"))[0], kind)
    except ValueError:
        return kind()
