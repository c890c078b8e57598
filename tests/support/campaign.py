"""Running the real command line in a folder."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

RANKTRACE = [sys.executable, "-m", "ranktrace"]


def ranktrace(folder, *arguments, env=None, timeout=900):
    return subprocess.run(
        [*RANKTRACE, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_campaign(folder, yaml_text, *arguments, env=None, status=0):
    """Returns the finished process; its results are in `folder/results/<run_id>`."""
    Path(folder, "ranktrace.yaml").write_text(dedent(yaml_text), encoding="utf-8")
    done = ranktrace(folder, "run", *arguments, env=env)
    assert done.returncode == status, done.stderr[-4000:]
    return done


def public_json(results, name):
    return json.loads(Path(results, "public", name).read_text(encoding="utf-8"))
