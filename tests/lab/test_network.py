import subprocess
from pathlib import Path

import msgspec
import pytest
from support.needs import need_program

from ranktrace.lab.capture import capture
from ranktrace.lab.cases import draw_cases
from ranktrace.lab.model import Answer, LabFolder
from ranktrace.lab.network import NoNamespacesError, namespaces
from ranktrace.plan.model import Plan


def test_only_the_chosen_link_is_limited_and_nothing_is_left():
    need_program("tc")
    try:
        with namespaces(2, {1: 80}) as paths:
            shown = [
                subprocess.check_output(["nsenter", f"--net={path}", "tc", "qdisc"], text=True)
                for path in paths
            ]
    except NoNamespacesError as error:
        pytest.skip(f"this machine makes no network namespaces: {error}")
    assert ["rate 80Mbit" in text for text in shown] == [False, True]
    assert not any(Path(path).exists() for path in paths)


def test_without_namespaces_a_slow_link_is_not_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    case = next(case for case in draw_cases(0, 4, ["slow_link"]) if case.faults)
    plan = Plan(
        root=str(tmp_path), invocation="", on_slurm=False, launches=[], config={}, restored_env={}
    )
    capture(plan, case)
    folder = LabFolder(tmp_path)
    answer = msgspec.json.decode(folder.answer(case.name).read_bytes(), type=Answer)
    assert "unshare is not installed" in answer.not_run
    assert not folder.capture(case.name).exists()
