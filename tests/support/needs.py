"""Skipping for what a machine lacks. CI installs everything, so there a skip is a failure."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CORPUS = Path(os.environ.get("RANKTRACE_CORPUS", ROOT.parent / "shared" / "corpus"))


def missing(reason):
    """For what can be installed. What the machine itself cannot do is a plain `pytest.skip`."""
    if os.environ.get("RANKTRACE_TESTS_STRICT"):
        pytest.fail(f"required in CI: {reason}")
    pytest.skip(reason)


def need_program(name):
    return shutil.which(name) or missing(f"{name} is not installed")
