"""Print the exports that make your own job leave dumps and logs.

In a job script, before torchrun: eval "$(ranktrace env --out DIR)"
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="where the job is to write: one folder for each job, which all its nodes can reach",
    )


def run(args: argparse.Namespace) -> int:
    from ranktrace.collect.live.capture import make_private
    from ranktrace.collect.live.exports import DUMP_STEM, shell_text

    folder = args.out.absolute()
    make_private(folder)
    if any(folder.glob(f"{DUMP_STEM}*")):
        print(
            f"ranktrace: {folder} holds dumps of an earlier job, which this one can overwrite or "
            "be confused with: give each job its own folder",
            file=sys.stderr,
        )
    sys.stdout.buffer.write(os.fsencode(shell_text(folder)))
    return 0
