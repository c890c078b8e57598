"""From the text cells of a report to typed columns."""

from __future__ import annotations

import polars as pl

from ranktrace.read.nsys.numbers import NumberReader
from ranktrace.read.nsys.reports import TEXT_COLUMNS, TIME_COLUMNS
from ranktrace.read.nsys.text import Batch

_INTEGER_COLUMNS = (
    *("start", "duration", "launch", "host_start", "host_duration", "longest", "calls"),
    *("pid", "tid", "launch_tid", "range_id", "stream", "grid", "bytes"),
)
_DEVICE = r"^(?:(?<gpu>.*?)\s*\((?<number>[0-9]{1,5})\)|(?<bare>[0-9]{1,5})(?:[.,]0*)?)$"
# Libraries that have a domain, for releases in which the default domain has no mark.
_KNOWN_DOMAIN = (
    r"^(?:NCCL|TSL|CCCL|CUB|Thrust|cuBLAS|cuDNN|cuSPARSE|cuSOLVER|MPI|UCX|NVSHMEM|TensorRT|DALI)"
    r":(?:[^:]|$)"
)
_ANY_DOMAIN = r"^[\w .-]+:[^: ]"
_TORCH_PREFIX = r"^(?:nccl|gloo|c10d):"


def to_frame(batch: Batch, numbers: NumberReader) -> pl.DataFrame:
    """Every report gets every column. `sound` is false where a needed cell makes no sense."""
    header = batch.header

    def column(place: int) -> pl.Series:
        cells = [row[place] for row in batch.rows]
        return pl.Series(header.headings[place].strip(), cells, pl.String)

    cells = {name: column(place) for name, place in header.places.items()}
    numeric = {name: series for name, series in cells.items() if name not in TEXT_COLUMNS}
    numbers.learn([*numeric.values(), *map(column, header.fraction_places)])
    # Sizes in MB are rounded to a thousand bytes, which would pass for a measurement.
    if "bytes" in numeric and header.unit("bytes") != "b":
        del numeric["bytes"]
    frame = pl.DataFrame(
        {
            name: numbers.times(series, batch.lines, header.unit(name))
            if name in TIME_COLUMNS
            else numbers.counts(series, batch.lines)
            for name, series in numeric.items()
        }
    )
    names = cells["name"].str.strip_chars().replace("", None)
    device = cells.get("device", names.clear(len(names))).str.strip_chars()
    device = device.str.extract_groups(_DEVICE)
    needed = [name for name in header.report.required if name in numeric]
    is_copy = pl.col("grid").is_null() if "grid" in numeric else names.str.starts_with("[CUDA mem")
    return frame.select(
        *(
            pl.col(name) if name in numeric else pl.lit(None, pl.Int64).alias(name)
            for name in _INTEGER_COLUMNS
        ),
        name=names,
        device=device.struct["number"].fill_null(device.struct["bare"]).cast(pl.Int64),
        gpu=device.struct["gpu"],
        is_copy=is_copy.fill_null(value=False),
        line=pl.Series(batch.lines),
        sound=pl.all_horizontal(pl.col(needed).is_not_null()),
    )


def has_domain_prefixes(names: pl.LazyFrame) -> bool:
    """Whether every name is `domain:text`. Older releases put nothing before a default range."""
    name = pl.col("name")
    marked = name.str.starts_with(":").any() & name.str.contains(":", literal=True).all()
    all_named = (name.str.contains(_ANY_DOMAIN) & ~name.str.contains(_TORCH_PREFIX)).all()
    return bool(names.select(marked | all_named).collect(engine="streaming").item())


def with_domains(ranges: pl.DataFrame, *, prefixed: bool) -> pl.DataFrame:
    name = pl.col("name")
    split = pl.lit(value=True) if prefixed else name.str.contains(rf"^:[^:]|{_KNOWN_DOMAIN}")
    parts = name.str.splitn(":", 2).struct
    return ranges.with_columns(
        domain=pl.when(split).then(parts[0].replace("", None)),
        range=pl.when(split).then(parts[1]).otherwise(name).replace("", None),
    )
