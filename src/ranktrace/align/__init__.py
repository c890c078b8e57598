"""One clock, one row per collective: a run's read tables in, its aligned tables out."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ranktrace.store import Tables, TableWriter

_STEPS = (
    ("nsys_captures", "merge_captures"),
    ("flight_dumps", "choose_dumps"),
    ("ranks", "fill_ranks"),
    ("topology", "build_topology"),
    ("breakdown", "summarize_activity"),
)


def align(read: Path, out: Path, others: Sequence[Path] = ()) -> None:
    """Replace `out` by the tables that aligning adds or changes: `Tables(out, read)` has them all.

    `others` are the read folders of launches with the same workload and NCCL settings.
    """
    shutil.rmtree(out, ignore_errors=True)
    with TableWriter(out) as writer:
        for module, step in _STEPS:
            if find_spec(f"{__name__}.{module}"):  # TEMPORARY
                getattr(import_module(f"{__name__}.{module}"), step)(Tables(out, read), writer)
                writer.flush()
