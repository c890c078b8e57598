"""What PyTorch's NCCL watchdog printed, in the terms that dumps are read in."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ranktrace.diagnose.failures.calls import Call, Position
from ranktrace.findings import Evidence
from ranktrace.ops import POINT_TO_POINT
from ranktrace.store import Tables
from ranktrace.tables.flight import DEFAULT_GROUP

_SHOWN = ("kind", "rank", "group", "seq", "op", "numel_in", "last_enqueued", "last_completed")


def watchdog_evidence(event: dict[str, Any]) -> Evidence:
    return Evidence("watchdog_events", {name: event[name] for name in _SHOWN})


class Watchdog:
    def __init__(self, tables: Tables) -> None:
        self.events = tables.get("watchdog_events").to_dicts()
        for event in self.events:
            if event["rank"] is None and event["group"] in (None, DEFAULT_GROUP):
                event["rank"] = event["group_rank"]
        groups = {(e["rank"], e["seq"]): e["group"] for e in self.events if e["group"] and e["seq"]}
        # A message without a group is taken to be of the default one only if every rank fits that.
        unnamed = [e for e in self.events if not e["group"] and (e["rank"], e["seq"]) not in groups]
        plain = all(e["group_rank"] in (None, e["rank"]) for e in unnamed)
        for event in self.events:
            guess = DEFAULT_GROUP if plain else None
            event["group"] = event["group"] or groups.get((event["rank"], event["seq"]), guess)
        self.fired = any(event["kind"] != "fingerprint" for event in self.events)
        # Those that a desync report says did not join.
        self.missing = {event["rank"] for event in self.events if event["state"] == "missing"}
        self.ranks = sorted({event["rank"] for event in self.events if event["rank"] is not None})

    def of_kind(self, *kinds: str) -> list[dict[str, Any]]:
        return [event for event in self.events if event["kind"] in kinds]

    def _with_counters(self) -> Iterator[dict[str, Any]]:
        return (
            event
            for event in self.of_kind("progress", "dump_signal")
            if None not in (event["rank"], event["group"], event["last_enqueued"])
        )

    def positions(self) -> dict[tuple[int, str], Position]:
        """By rank and group."""
        seen: dict[tuple[int, str], Position] = {}
        for call in self.calls:
            if call.key:
                seen.setdefault((call.rank, call.key[0]), Position(call.key[1], None))
        with_p2p = {call.group for call in self.calls if call.is_p2p}
        for event in self._with_counters():
            entered, completed = event["last_enqueued"], event["last_completed"]
            if event["group"] not in with_p2p:
                # It can be -1 or uninitialised.
                valid = completed is not None and 0 <= completed <= entered
                seen[event["rank"], event["group"]] = Position(
                    entered, completed if valid else None
                )
        return seen

    @cached_property
    def calls(self) -> list[Call]:
        """Per rank and group, the first call that timed out or that counters show unfinished."""
        calls: dict[tuple[int, str | None], Call] = {}
        joined = [event for event in self.events if event["state"] == "joined"]
        for event in sorted(self.of_kind("timeout") + joined, key=lambda event: event["seq"] or 0):
            if event["rank"] is not None:
                calls.setdefault((event["rank"], event["group"]), _call(event, event["seq"]))
        for event in self._with_counters():
            completed = event["last_completed"]
            if completed is not None and 0 <= completed < event["last_enqueued"]:
                calls.setdefault((event["rank"], event["group"]), _call(event, completed + 1))
        return list(calls.values())


def _call(event: dict[str, Any], seq: int | None) -> Call:
    is_p2p = event["op"] in POINT_TO_POINT
    return Call(
        event["rank"],
        event["op"],
        watchdog_evidence(event),
        group=event["group"],
        seq=None if is_p2p else seq,
        timeout_ms=event["timeout_ms"],
        is_p2p=is_p2p,
    )
