"""Tables in, findings out."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import get_args

from ranktrace.findings import Confidence, Finding
from ranktrace.store import Tables

_DETECTORS = {
    "failures": "find_failures",
    "settings": "find_misconfiguration",
    "slowness": "find_slowness",
}
_FAILURES = ("mismatch", "crash", "hang")


def diagnose(tables: Tables) -> list[Finding]:
    """Most important first: what ended the job, then what cost it the most time."""
    findings: list[Finding] = []
    for module, function in _DETECTORS.items():
        if find_spec(f"{__name__}.{module}") is not None:  # TEMPORARY
            findings += getattr(import_module(f"{__name__}.{module}"), function)(tables)
    _locate(findings, tables)
    return sorted(findings, key=_importance)


def _importance(finding: Finding) -> tuple[bool, float, int]:
    if finding.cause in _FAILURES:
        return False, 0.0, 0
    return True, -(finding.time_lost_s or 0.0), get_args(Confidence).index(finding.confidence)


def _locate(findings: list[Finding], tables: Tables) -> None:
    """Fill in the culprits' hosts and devices where a detector has not."""
    if not any(finding.ranks for finding in findings):
        return
    hosts: dict[int, str] = {}
    for table in ("exits", "flight_dumps", "processes"):
        hosts.update(tables.scan(table).select("rank", "host").drop_nulls().collect().rows())
    devices = dict(tables.scan("processes").select("rank", "device").drop_nulls().collect().rows())
    for finding in findings:
        if not finding.hosts:
            finding.hosts = list(dict.fromkeys(hosts[r] for r in finding.ranks if r in hosts))
        if not finding.devices and all(rank in devices for rank in finding.ranks):
            finding.devices = [devices[rank] for rank in finding.ranks]
