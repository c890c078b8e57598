"""Turn the files of one job into evidence.

Formats are told by content: NCCL logs, Flight Recorder dumps, torch.profiler traces, nsys
output and nccl-tests results, plain or compressed.
"""

import argparse
from pathlib import Path

from ranktrace import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a file or a folder")
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="gets private/ and public/"
    )
    parser.add_argument(
        "--configfile", type=Path, metavar="YAML", help="its `publish:` section is applied"
    )


def run(args: argparse.Namespace) -> int:
    startup.collect_less()
    startup.tune_libraries()
    from ranktrace.pipeline import analyze

    if args.configfile is None:
        return analyze(args.paths, args.out)
    from ranktrace.bundle import DEFAULT_CONFIG
    from ranktrace.config import load_config

    return analyze(args.paths, args.out, load_config([DEFAULT_CONFIG, args.configfile]).publish)
