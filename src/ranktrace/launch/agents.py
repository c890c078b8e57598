"""The launcher's end of the node agents: orders, signs of life and clock offsets."""

from __future__ import annotations

import json
import subprocess
import threading
import time
from contextlib import suppress
from typing import IO, Any

_LOST_AFTER_S = 60
_FINISH_PATIENCE_S = 300


class Agents:
    def __init__(self, command: list[str], log: IO[bytes]) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            # Out of reach of a signal to our process group: it has to outlive us.
            start_new_session=True,
        )
        self._heard: dict[int, float] = {}
        self._best: dict[int, dict[str, Any]] = {}
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def order(self, text: str) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):
            self._process.stdin.write(f"{text}\n".encode())

    def ping(self) -> None:
        self.order(f"ping {time.time_ns()}")

    def lost(self) -> list[int]:
        """Nodes that answered once and no longer do."""
        heard = dict(self._heard)
        newest = max(heard.values(), default=0)
        return sorted(node for node, when in heard.items() if newest - when > _LOST_AFTER_S)

    def clock_probes(self) -> list[dict[str, Any]]:
        return [self._best[node] for node in sorted(self._best)]

    def finish(self, patience_s: float = _FINISH_PATIENCE_S) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()
        try:
            self._process.wait(patience_s)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._listener.join(1)

    def _listen(self) -> None:
        """A node's clock was read between our ping and its answer; the quickest pair bounds it."""
        assert self._process.stdout is not None
        for line in open(self._process.stdout.fileno(), "rb", closefd=False):  # noqa: SIM115
            now = time.time_ns()
            with suppress(ValueError, TypeError):
                node, host, sent, theirs = json.loads(line)
                self._heard[node] = time.monotonic()
                half = (now - int(sent)) // 2
                if node not in self._best or half < self._best[node]["uncertainty_ns"]:
                    self._best[node] = {
                        "node_rank": node,
                        "host": host,
                        "offset_ns": theirs - (now - half),
                        "uncertainty_ns": half,
                    }
