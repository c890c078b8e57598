"""What the node agent and `ranktrace attach` expect of a collector."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Worker:
    pid: int
    rank: int | None
    local_rank: int | None


class Collector(Protocol):
    """Built as `Class(options, folder, records)`: a dict, a folder of its own and a `RecordFile`.

    It writes rows to `records`, among them one of `instruments` that says how it went.
    """

    def start(self, workers: Sequence[Worker]) -> None:
        """Return once recording. In a campaign the workers have imported torch and wait."""

    def stop(self) -> None:
        """Write what is left. The workers may be gone already."""
