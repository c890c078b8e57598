"""The bpftrace program. Nothing but numbers goes into it.

An event is one line: `pid tid family serial time_ns probe position values...`. `serial` counts a
thread's events of one family, which restores their order and shows exactly how many were lost.
`probe` is an index, or EXIT. `position` is the stack pointer at entry, or for Gloo the distance
from the function to its caller.
"""

from __future__ import annotations

import platform
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ranktrace.collect.ebpf.aliases import alias
from ranktrace.collect.ebpf.probes import Probe

FAMILIES = ("nccl", "gloo", "cuda", "operator", "python")
EXIT = -1

_X86 = platform.machine() == "x86_64"
_STACK = 'reg("sp")'
_STACK_BEFORE_RETURN = 'reg("sp") - 8' if _X86 else _STACK
_CALLER = '*(uint64 *)uptr(reg("sp")) - reg("ip")' if _X86 else 'reg("r30") - reg("pc")'


def attach_point(kind: str, probe: Probe) -> str:
    target = alias(probe.symbol) if probe.symbol.shares_name else hex(probe.symbol.address)
    return f"{kind}:/proc/self/fd/{probe.descriptor}:{target}"


def write_program(probes: Sequence[Probe], pids: Iterable[int], max_events: int) -> str:
    """`max_events` is for each thread and family."""
    ours = " || ".join(f"pid == {pid:d}" for pid in pids)

    def clause(points: Sequence[str], family: str, fields: Sequence[str]) -> str:
        number = FAMILIES.index(family)
        return (
            f"{', '.join(points)} /({ours}) && @armed/ {{\n"
            f"  $serial = @serial[tid, {number}] + 1; @serial[tid, {number}] = $serial;\n"
            f"  if ($serial <= {max_events:d}) {{\n"
            f'    printf("%d %d {number} %lld %lld{" %lld" * len(fields)}\\n",\n'
            f"      pid, tid, $serial, nsecs, {', '.join(fields)});\n"
            "  }\n}\n"
        )

    clauses = []
    exits = defaultdict(list)
    for index, probe in enumerate(probes):
        # Gloo's methods get no return probe. One replaces the return address, and a C++
        # exception that unwinds through it aborts the process.
        position = _CALLER if probe.family == "gloo" else _STACK
        values = [f"arg{place}" for place in probe.arguments.values()]
        fields = [str(index), position, *values]
        clauses.append(clause([attach_point("uprobe", probe)], probe.family, fields))
        if probe.family != "gloo":
            exits[probe.family].append(attach_point("uretprobe", probe))
    for family, points in exits.items():
        clauses.append(clause(points, family, [str(EXIT), _STACK_BEFORE_RETURN, "retval"]))
    return "".join(clauses)


def write_controls(on: Probe, off: Probe, own_pid: int, beat_ms: int) -> str:
    """The beat shows how far the output has come. Once off, it also lists each last serial."""
    ours = f"/pid == {own_pid:d}/"
    return (
        f'{attach_point("uprobe", on)} {ours} {{ @armed = 1; printf("on\\n"); }}\n'
        # The entry in @serial declares that map for a program without other probes.
        f"{attach_point('uprobe', off)} {ours} {{ @armed = 0; @off = 1; @serial[tid, 0] = 0; }}\n"
        f"interval:ms:{beat_ms:d} {{\n"
        '  if (@off) { print(@serial); }\n  printf("beat %lld\\n", nsecs);\n}\n'
    )
