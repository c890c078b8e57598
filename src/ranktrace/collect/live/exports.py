"""The variables that make a user's own job leave evidence."""

from __future__ import annotations

import secrets
import shlex
from pathlib import Path

DUMP_STEM = "flight_rank_"
_BUFFER_ENTRIES = "2000"

# The comments come last: `eval $(...)` without quotes joins the lines, and one that came first
# would swallow every export without a word.
_COMMENTS = f"""
# Put these before torchrun, on every node: eval "$(ranktrace env --out DIR)"
# *_BUFFER_SIZE     the Flight Recorder keeps each rank's last {_BUFFER_ENTRIES} collectives.
#                   TORCH_FR_* are the names from torch 2.8, TORCH_NCCL_* the older ones.
# *_TEMP_FILE       where a rank writes its dump; a later dump replaces it.
# DUMP_ON_TIMEOUT   every rank dumps when a collective times out. It needs ENABLE_MONITORING,
#                   which also ends a rank whose watchdog is stuck.
# *_PIPE_FILE       lets `ranktrace snapshot` ask for a dump. It is in /tmp because torch
#                   fails if it cannot make a pipe, as on some shared file systems.
# NCCL_DEBUG*       NCCL logs its set-up and its warnings to a file, and nothing per call.
# PYTHONFAULTHANDLER  a rank that crashes prints its Python stacks to the job's output.
"""


def job_variables(folder: Path) -> dict[str, str]:
    dumps = str(folder / DUMP_STEM)
    return {
        "TORCH_FR_BUFFER_SIZE": _BUFFER_ENTRIES,
        "TORCH_NCCL_TRACE_BUFFER_SIZE": _BUFFER_ENTRIES,
        "TORCH_FR_DUMP_TEMP_FILE": dumps,
        "TORCH_NCCL_DEBUG_INFO_TEMP_FILE": dumps,
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_NCCL_ENABLE_MONITORING": "1",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": f"/tmp/ranktrace_{secrets.token_hex(6)}_rank_",
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,GRAPH,ENV",
        "NCCL_DEBUG_FILE": f"{str(folder).replace('%', '%%')}/nccl.%h.%p.log",
        "PYTHONFAULTHANDLER": "1",
    }


def shell_text(folder: Path) -> str:
    exports = (f"export {k}={shlex.quote(value)}\n" for k, value in job_variables(folder).items())
    return "".join(exports) + _COMMENTS
