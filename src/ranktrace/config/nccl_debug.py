"""NCCL ignores a debug level or subsystem that it does not know, and the GPU time is wasted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ranktrace.config.values import nearest

_LEVELS = ("NONE", "VERSION", "WARN", "INFO", "ABORT", "TRACE")
_SUBSYSTEMS = (
    *("INIT", "COLL", "P2P", "SHM", "NET", "GRAPH", "TUNING", "ENV", "ALLOC", "ALLOC_HOST", "CALL"),
    *("PROXY", "NVLS", "BOOTSTRAP", "REG", "PROFILE", "RAS", "DESTROY", "ALL"),
)


def normalized(env: Mapping[str, str | None]) -> dict[str, str | None]:
    """NCCL takes either case, but not a space after a comma."""
    return {
        name: value.upper().replace(" ", "")
        if value and name in ("NCCL_DEBUG", "NCCL_DEBUG_SUBSYS")
        else value
        for name, value in env.items()
    }


def warnings(env: Mapping[str, str | None]) -> Iterator[str]:
    """These are not errors: a newer or a vendor's NCCL may know more than we do."""
    level, subsystems = env.get("NCCL_DEBUG"), env.get("NCCL_DEBUG_SUBSYS")
    if level and level not in _LEVELS:
        yield _unknown("NCCL_DEBUG level", level, _LEVELS)
    for subsystem in subsystems.removeprefix("^").split(",") if subsystems else ():
        if subsystem not in _SUBSYSTEMS:
            yield _unknown("NCCL_DEBUG_SUBSYS subsystem", subsystem, _SUBSYSTEMS)
    if subsystems and level in (None, "NONE", "VERSION", "WARN"):
        yield "NCCL_DEBUG_SUBSYS has no effect unless NCCL_DEBUG is INFO or TRACE"


def _unknown(what: str, word: str, valid: tuple[str, ...]) -> str:
    guess = nearest(word, valid)
    hint = f"did you mean {guess}?" if guess else f"known: {', '.join(valid)}"
    return f"unknown {what} {word!r}; {hint}"
