"""Running the real command line in a folder."""

import json
import os
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path
from textwrap import dedent

import psutil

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


def attempts(results):
    """How often each run has been launched."""
    specs = Path(results, "private", "captures").glob("*/control/spec.json")
    return {spec.parents[1].name: json.loads(spec.read_text())["attempt"] for spec in specs}


def processes_in(folder):
    """Whatever still runs with its working folder there."""
    found = []
    for process in psutil.process_iter(["cwd", "status"]):
        inside = process.info["cwd"] and Path(process.info["cwd"]).is_relative_to(folder)
        if inside and process.info["status"] != psutil.STATUS_ZOMBIE and process.pid != os.getpid():
            found.append(process)
    return found


def wait_for(condition, patience_s=300):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def bare_python(folder, packages):
    """A virtual environment that has only these of our installed packages."""
    venv.create(folder, symlinks=True)
    (site,) = Path(folder).glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if packages(entry.name.lower()):
            (site / entry.name).symlink_to(entry)
    return Path(folder, "bin", "python")
