"""Memory whose floor keeps rising. A peak, a single jump or a cache that fills is no leak."""

from __future__ import annotations

from collections.abc import Iterator

import polars as pl

from ranktrace.diagnose.slowness.intervals import SECOND, median
from ranktrace.diagnose.slowness.steady import during, working_periods
from ranktrace.diagnose.slowness.symptoms import Symptom, evidence, spell
from ranktrace.store import Tables

_SLICES = 8
_FEWEST_RISES = 3
_SMALLEST_BYTES = 32e6
_SMALLEST_SHARE = 0.02
_SMALLEST_TENSOR_BYTES = 2e6
_PROFILER_BYTES_PER_EVENT = 1000
_FLOOR = pl.col("floor")

_ADVICE = (
    "Look for lists and caches that gain an entry every step, above all tensors that still hold "
    "their graph: keep loss.item() or tensor.detach(). `torch_profiler.profile_memory` shows "
    "whether it is tensors, and tracemalloc finds Python objects."
)


def find_growth(tables: Tables, periods: pl.DataFrame) -> Iterator[Symptom]:
    # The probe's buffers grow with the sizes that it was asked to measure.
    if not tables.rows("measurement_summary"):
        yield from _in_samples(tables, working_periods(tables, periods))
        yield from _in_allocator(tables)


def _in_samples(tables: Tables, periods: pl.DataFrame) -> Iterator[Symptom]:
    columns = ("rank", "time_ns", "rss_gb", "vram_gb")
    samples = during(tables.scan("process_samples").select(columns), "time_ns", periods)
    if samples.is_empty():
        return
    events = dict(
        tables.scan("host_calls").group_by("rank").len().collect(engine="streaming").rows()
    )
    position = pl.int_range(pl.len()) * _SLICES // pl.len()
    elapsed = pl.col("time_ns") - pl.col("time_ns").min()
    for (rank,), own in samples.group_by("rank", maintain_order=True):
        # Samples thin out as a job goes on, so a long one is cut by time.
        part = position if own.height < 100 else elapsed * _SLICES // (elapsed.max() + 1)
        for column, memory in (("vram_gb", "GPU memory"), ("rss_gb", "host memory")):
            floors = _floors(own.drop_nulls(column).with_columns(floor=pl.col(column) * 1e9), part)
            if floors.height < _SLICES - 2:
                continue
            recorded = events.get(rank, 0) * _PROFILER_BYTES_PER_EVENT if column == "rss_gb" else 0
            least = max(_SMALLEST_BYTES, _SMALLEST_SHARE * floors["floor"][0]) + recorded
            yield from _judge(rank, floors, least, memory, "process_samples")


def _in_allocator(tables: Tables) -> Iterator[Symptom]:
    if not tables.rows("allocator_samples"):
        return
    steps = (
        tables.scan("steps")
        .filter(source="torch_profiler")
        .select("rank", "file", "step", began="start_ns")
        .with_columns(pl.col("rank").fill_null(-1))
        .sort("began")
    )
    floors = (
        tables.scan("allocator_samples")
        .select("rank", "file", "device", "time_ns", "allocated_bytes")
        .drop_nulls(["time_ns", "allocated_bytes"])
        .with_columns(pl.col("rank").fill_null(-1))
        .sort("time_ns")
        .join_asof(
            steps, left_on="time_ns", right_on="began", by=["rank", "file"], check_sortedness=False
        )
        .drop_nulls("step")
        .group_by("rank", "file", "device", "step")
        .agg(pl.col("time_ns").min(), pl.col("allocated_bytes").min())
        .with_columns(pl.col("rank").replace(-1, None), floor="allocated_bytes")
        .sort("rank", "file", "device", "step")
        .collect()
    )
    for (rank, _, device), own in floors.group_by("rank", "file", "device", maintain_order=True):
        memory = f"tensor memory on {'the host' if device is None else 'its GPU'}"
        # What was allocated before the profile began is freed unseen in its first step.
        later = own.drop("file").slice(int(device is None))
        yield from _judge(rank, later, _SMALLEST_TENSOR_BYTES, memory, "allocator_samples")


def _floors(samples: pl.DataFrame, part: pl.Expr) -> pl.DataFrame:
    lowest = samples.with_columns(part=part).sort("part", "floor", "time_ns")
    return lowest.unique("part", keep="first", maintain_order=True)


def _judge(
    rank: int | None, floors: pl.DataFrame, least_bytes: float, memory: str, table: str
) -> Iterator[Symptom]:
    rises = floors["floor"].diff().drop_nulls()
    usual = median(rises)
    grown = usual * len(rises)
    rising = rises > usual / 4
    if (
        len(rises) < _FEWEST_RISES
        or grown < least_bytes
        or rising.sum() < 0.7 * len(rises)
        or not rising[-2:].any()
        or median(rises[len(rises) // 2 :]) < usual / 2
    ):
        return
    elapsed = floors["time_ns"][-1] - floors["time_ns"][0]
    yield Symptom(
        cause="memory_growth",
        rank=rank,
        confidence="high" if elapsed >= 60 * SECOND else "medium",
        what=f"gained about {grown / 1e6:,.0f} MB of {memory} in {spell(elapsed)}, steadily and "
        "with no sign of levelling off",
        advice=_ADVICE,
        observed_ns=elapsed,
        evidence=evidence(table, floors.gather_every(1 + (floors.height - 1) // 5)),
    )
