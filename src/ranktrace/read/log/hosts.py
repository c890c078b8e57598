"""Telling which host wrote a message, though text can stick to a name or its front be cut off."""

from __future__ import annotations

from collections import Counter, defaultdict

from ranktrace.read.log.prefixes import Prefix

# A spelling this many times rarer than a like one with the same pid is a damaged copy of it.
_RARER = 4


class Hosts:
    def __init__(self) -> None:
        self.names: set[str] = set()
        # How often each spelling began a line, and how often it was seen at all, by pid.
        self._clean: dict[int, Counter[str]] = defaultdict(Counter)
        self._seen: dict[int, Counter[str]] = defaultdict(Counter)
        self._clean_names: set[str] = set()

    def learn(self, prefix: Prefix, lines: int) -> None:
        if prefix.pid is not None and prefix.token:
            self._seen[prefix.pid][prefix.token] += lines
            if not prefix.before:
                self._clean[prefix.pid][prefix.token] += lines
                self._clean_names.add(prefix.token)

    def resolve(self, prefix: Prefix, *, tearing: bool) -> str | None:
        """None where the prefix may be made of two processes' pieces."""
        token, pid = prefix.token, prefix.pid
        if token is None or pid is None:
            return None
        clean = self._clean[pid]
        for name, lines in clean.most_common(8):
            alike = token.endswith(name) or name.endswith(token)
            if alike and name != token and lines > max(_RARER * clean[token], int(tearing)):
                return self._known(name)
        if tearing and (clean[token] if clean else self._seen[pid][token] - 1) < 2:
            return None
        if not clean[token]:
            endings = (token[start:] for start in range(len(token)))
            token = next((name for name in endings if name in self._clean_names), token)
        return self._known(token) if token else None

    def _known(self, name: str) -> str:
        self.names.add(name)
        return name
