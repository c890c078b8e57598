"""What `ranktrace attach` shows while it records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table

from ranktrace.collect.live.tally import Tally

_NAMES_IN_TABLE = 15
_NAMES_IN_LINE = 6
_GPU_FIELDS = {
    "rank": "rank {}",
    "utilization_pct": "{:.0f}% busy",
    "memory_used_gb": "{:.1f} GB",
    "power_w": "{:.0f} W",
    "temperature_c": "{:.0f} C",
    "sm_clock_mhz": "{} MHz",
    "throttle_reasons": "throttling: {}",
}


@contextmanager
def showing(tally: Tally, console: Console) -> Iterator[Callable[[float], None]]:
    """Yields the function that shows the totals after so many seconds."""
    if console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda seconds: live.update(_screen(tally, seconds), refresh=True)
    else:
        yield lambda seconds: console.print(_lines(tally, seconds), soft_wrap=True)


def _screen(tally: Tally, seconds: float) -> Group:
    table = Table("call", title=f"{seconds:.0f} s (Ctrl-C ends the recording)", box=None)
    for heading in ("calls", "host ms", "mean us", "MB"):
        table.add_column(heading, justify="right")
    for total in tally.calls()[:_NAMES_IN_TABLE]:
        table.add_row(
            total.name,
            f"{total.calls:,}",
            f"{total.total_ns / 1e6:,.1f}",
            f"{total.total_ns / total.calls / 1e3:,.1f}",
            "" if total.size_bytes is None else f"{total.size_bytes / 1e6:,.1f}",
        )
    return Group(table, *map(_gpu_line, tally.latest_gpu_samples()))


def _lines(tally: Tally, seconds: float) -> str:
    totals = tally.calls()
    calls = [f"{sum(total.calls for total in totals)} calls"]
    calls += (f"{total.name} {total.calls}" for total in totals[:_NAMES_IN_LINE])
    lines = [", ".join(calls), *map(_gpu_line, tally.latest_gpu_samples())]
    return "\n".join(f"{seconds:.0f} s: {line}" for line in lines)


def _gpu_line(sample: Mapping[str, Any]) -> str:
    known = (form.format(sample[k]) for k, form in _GPU_FIELDS.items() if sample[k] is not None)
    return f"GPU {sample['device']}: {', '.join(known)}"
