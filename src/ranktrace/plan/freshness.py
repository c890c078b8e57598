"""Whether an earlier launch still stands.

A receipt's file name is a launch job's output, so this holds even without Snakemake's history.
"""

from __future__ import annotations

import shutil
from pathlib import Path

import msgspec

from ranktrace.plan.model import SUCCESSES, Launch, Receipt
from ranktrace.plan.software import driver_version
from ranktrace.results_folder import ResultsFolder


def receipt_name(folder: ResultsFolder, launch: Launch, on_slurm: bool, retry_failed: bool) -> str:
    """The existing receipt if its launch stands, else a name that no file has yet."""
    paths = sorted(folder.receipts(launch.run).glob("[0-9]*.json"), key=_number)
    if not paths:
        return "1.json"
    receipt = msgspec.json.decode(paths[-1].read_bytes(), type=Receipt)
    failed = receipt.status not in SUCCESSES
    stale = (
        receipt.digest != launch.digest
        or not folder.capture(launch.run).is_dir()
        # A launch that succeeded would have gone the same way with another deadline.
        or (failed and (retry_failed or receipt.deadlines != (launch.timeout_s, launch.stall_s)))
        or (on_slurm and not receipt.on_slurm)
        # A login node's driver and programs say nothing about the compute nodes'.
        or (not receipt.on_slurm and _machine_changed(receipt, launch))
    )
    return f"{_number(paths[-1]) + 1}.json" if stale else paths[-1].name


def has_nsys(launch: Launch) -> bool:
    return any(map(shutil.which, launch.instruments["nsys"]["candidates"]))


def _machine_changed(receipt: Receipt, launch: Launch) -> bool:
    return receipt.driver != driver_version() or ("nsys" in receipt.lacked and has_nsys(launch))


def _number(path: Path) -> int:
    return int(path.stem)
