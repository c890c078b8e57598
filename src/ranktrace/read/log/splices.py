"""The start of one process's line and the end of another's can make a well-formed message."""

from __future__ import annotations

from collections import Counter
from typing import Any

import polars as pl

_USE = ["host", "pid", "kind", "comm", "nranks"]
# An address this many times rarer in one process than in another got there by a tear.
_RARER = 10
# Where the writer changes less often than this, output came in blocks and not by lines.
_MOST_CHANGES_OF_WRITER = 0.4


class Splices:
    def __init__(self) -> None:
        self._uses: Counter[tuple[Any, ...]] = Counter()

    def find(self, rows: pl.DataFrame) -> pl.Series:
        """Which of a chunk's calls and decisions cannot be trusted, in a log that has tears."""
        rows = rows.select(_USE)
        telling = (
            pl.col("kind").is_in(["coll_info", "tuning", "init"]) & pl.col("pid").is_not_null()
        )
        for *use, lines in rows.filter(telling).group_by(_USE).len().iter_rows():
            self._uses[tuple(use)] += lines
        return _among(rows, self._foreign_calls()) | self._ends_of_blocks(rows)

    def _foreign_calls(self) -> list[tuple[Any, ...]]:
        """On a communicator that the process never made, and hardly used."""
        most: Counter[str] = Counter()
        for (_, _, _, comm, _), lines in self._uses.items():
            most[comm] = max(most[comm], lines)
        return [
            (host, pid, kind, comm, nranks)
            for (host, pid, kind, comm, nranks), lines in self._uses.items()
            if kind == "coll_info"
            and (host, pid, "init", comm, nranks) not in self._uses
            and (lines == 1 or lines * _RARER < most[comm])
        ]

    def _ends_of_blocks(self, rows: pl.DataFrame) -> pl.Series:
        """Lines whose end the writer of the next line could have written."""
        following = rows.with_columns(pl.col("host", "pid").shift(-1))
        changes = (following["pid"] != rows["pid"]) | (following["host"] != rows["host"])
        changes = changes.fill_null(False)
        in_blocks = changes.sum() < _MOST_CHANGES_OF_WRITER * rows.height
        usual = [use for use, lines in self._uses.items() if use[2] != "init" and lines > 1]
        return changes & _among(following, usual if in_blocks else [])


def _among(rows: pl.DataFrame, uses: list[tuple[Any, ...]]) -> pl.Series:
    listed = pl.DataFrame(uses, rows.schema, orient="row").with_columns(listed=True)
    joined = rows.join(listed, _USE, "left", nulls_equal=True, maintain_order="left")
    return joined["listed"].fill_null(False)
