"""The script that people write for an NCCL log: `regex_loop.py LOG OUT.csv`.

It keeps the text of each line that one of four patterns finds, and types no field.
"""

import csv
import re
import sys
from pathlib import Path

PATTERNS = {
    "init": re.compile(r"NCCL INFO .*(?:Init (?:START|COMPLETE)|NCCL version)"),
    "topology": re.compile(r"NCCL INFO (?:Ring|Trees|Channel) "),
    "tuning": re.compile(r"NCCL INFO .*Bytes -> Algo"),
    "coll_info": re.compile(r"NCCL INFO \w+: opCount"),
}


def main(log: str, out: str) -> None:
    with Path(log).open(errors="replace") as lines, Path(out).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("kind", "evidence"))
        for line in lines:
            for kind, pattern in PATTERNS.items():
                if pattern.search(line):
                    writer.writerow((kind, line.strip()))
                    break


if __name__ == "__main__":
    main(*sys.argv[1:])
