"""A stage as rows of the `stages` and `spans` tables."""

from __future__ import annotations

from typing import Any

from .records import RecordFile
from .sampler import Stage


def stage_tables(*stages: Stage) -> dict[str, list[dict[str, Any]]]:
    return {
        "stages": [{**stage.row(), "origin": stage.origin} for stage in stages],
        "spans": [
            {
                "source": "stages",
                "category": "stage",
                "name": stage.name,
                "start_ns": stage.first.time_ns,
                "duration_ns": stage.last.steady_ns - stage.first.steady_ns,
            }
            for stage in stages
        ],
    }


def write_stage(records: RecordFile, stage: Stage) -> None:
    for table, rows in stage_tables(stage).items():
        records.write_many(table, rows)
