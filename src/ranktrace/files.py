"""Writing so that a reader never sees half a result, and fingerprints of content."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).parent

# The code on which each stage's result depends. Launches are not here: an upgrade repeats none.
_SHARED = (
    "tables",
    "store.py",
    "distinct.py",
    "substrings.py",
    "ops.py",
    "frames.py",
    "statuses.py",
)
_PUBLISHING = ("publish_settings.py", "findings.py", "identifiers.py", "results.py", "verdict.py")
STAGE_CODE = {
    "read": ("read", "limits.py", "identifiers.py", "worker/exceptions.py", *_SHARED),
    "align": ("align", *_SHARED),
    "diagnose": ("diagnose", "findings.py", *_SHARED),
    "publish": ("publish", "compare", *_PUBLISHING, *_SHARED),
}


def write_whole(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:16]


def code_digest(*parts: str) -> str:
    """Changes when the named modules or subpackages of ranktrace do."""
    roots = [PACKAGE / part for part in parts]
    files = [file for root in roots for file in (root, *sorted(root.rglob("*")))]
    return digest(sha256(file) for file in files if file.is_file() and file.suffix != ".pyc")
