import json
import shutil

import pytest
from support.compare import JITTER, compare, launch, probe, probed, result, rows_of, steps
from support.publishing import snapshot

import ranktrace
from ranktrace.cli import main

CORRECT = [{"check": "results_correct", "status": "pass"}]


def version(value):
    return [{"name": "nccl_version", "value": value}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    launches = probed(100, route={"transport": "P2P"}, checks=CORRECT, facts=version("2.21.5"))
    return result(tmp_path_factory.mktemp("base"), launches)


def summary(folder):
    return (folder / "public" / "summary.md").read_text()


def test_a_slowdown_fails_the_gate_and_names_its_cause(base, tmp_path, capsys):
    launches = probed(130, "renamed", route={"transport": "SHM"}, facts=version("2.27.3"))
    shutil.copytree(result(tmp_path / "new", launches) / "public", tmp_path / "copy")
    out = tmp_path / "out"
    assert compare(base, tmp_path / "copy", out) == 1
    (row,) = rows_of(out, "speed")
    assert (row["verdict"], row["cause"], row["unit"]) == ("worse", "P2P became SHM", "us")
    assert row["change_low_pct"] < row["change_pct"] == pytest.approx(30)
    assert row["new"] == pytest.approx(130, rel=0.01)
    assert "nccl_version 2.21.5 became 2.27.3" in [row["cause"] for row in rows_of(out, "path")]
    assert capsys.readouterr().out.startswith("NEW is slower.")
    assert "## Verdict\n\n**NEW is slower.**" in summary(out)
    assert "Nothing checked the results of NEW" in summary(out)

    aspects = ranktrace.load(out)["comparison"]["aspect"]
    assert list(aspects.unique()) == ["correctness", "path", "speed"]
    assert main(["verify", str(out)]) == 0
    assert main(["publish", str(out), "--to", str(tmp_path / "sent")]) == 0
    first = snapshot(out / "public")
    assert compare(base, tmp_path / "new", out) == 1
    assert snapshot(out / "public") == first

    assert compare(base, tmp_path / "new", out, "--threshold", "40") == 0
    assert "**The same speed, within 40%.**" in summary(out)
    assert compare(tmp_path / "new", base, out) == 0
    assert "**NEW is faster.**" in summary(out)


@pytest.mark.parametrize(
    ("fault", "headline"),
    [
        ({"run": {"status": "hang"}}, "A run of NEW failed."),
        ({"checks": [{"check": "results_correct", "status": "fail"}]}, "a wrong result."),
    ],
)
def test_a_fault_fails_the_gate_however_fast_the_rest_is(base, tmp_path, fault, headline):
    new = result(tmp_path / "new", [*probed(50), launch(repeat=6, bandwidth=[probe(51)], **fault)])
    assert compare(base, new, tmp_path / "out") == 1
    assert f"{headline}**" in summary(tmp_path / "out")
    (row,) = rows_of(tmp_path / "out", "speed")
    assert (row["verdict"], row["new_launches"]) == ("better", 5)
    assert compare(new, base, tmp_path / "out", "--threshold", "200") == 0
    assert "better" in [row["verdict"] for row in rows_of(tmp_path / "out", "correctness")]


def test_a_side_on_which_everything_crashed(base, tmp_path, capsys):
    crashed = result(tmp_path / "crashed", [launch(run={"status": "crash"})])
    assert compare(base, crashed, tmp_path / "out") == 1
    assert rows_of(tmp_path / "out", "speed")[0]["detail"] == "every launch of NEW failed"
    assert compare(crashed, base, tmp_path / "out") == 2
    assert "every run failed" in capsys.readouterr().err


def test_one_launch_is_inconclusive(base, tmp_path):
    new = result(tmp_path / "new", probed(300, factors=[1]))
    assert compare(base, new, tmp_path / "out") == 0
    (row,) = rows_of(tmp_path / "out", "speed")
    assert (row["verdict"], row["change_low_pct"]) == ("inconclusive", None)
    assert f"About {row['repeats_needed']} repeats would settle it" in summary(tmp_path / "out")


def test_like_is_compared_with_like_and_the_rest_stays_visible(tmp_path):
    def side(name, times):
        launches = [
            one
            for (config, model), time in times.items()
            for one in probed(time, config, JITTER[:3], swept={"MODEL": model})
        ]
        return result(tmp_path / name, launches)

    base = side("base", {("a", "x"): 100, ("a", "y"): 200, ("b", "x"): 400})
    new = side("new", {("a", "y"): 200, ("a", "x"): 150, ("c", "x"): 400})
    assert compare(base, new, tmp_path / "out") == 1
    rows = rows_of(tmp_path / "out", "speed")
    assert [(r["debug_config"], r["change_pct"], r["verdict"], r["detail"]) for r in rows] == [
        ("a", 0, "same", None),
        ("a", 50, "worse", None),
        ("c", None, "inconclusive", "BASE has no such config"),
        ("b", None, "inconclusive", "NEW has no such config"),
    ]
    hidden = [row for row in rows_of(tmp_path / "out", "path") if row["metric"] == "MODEL"]
    assert {row["verdict"] for row in hidden} == {"inconclusive"}


def test_a_script_is_compared_by_its_steps_and_its_collectives(tmp_path):
    def side(name, step_ms, **tables):
        call = {"dtype": "float32", "bytes": 64, "nranks": 2, "sources": "flight_recorder"}
        launches = [
            launch(
                repeat=repeat,
                steps=steps([step_ms * factor] * 20),
                bandwidth=[probe(80 * factor, source="flight_recorder")],
                collectives=[call | {"op": "broadcast"}],
                **tables,
            )
            for repeat, factor in enumerate(JITTER, 1)
        ]
        return result(tmp_path / name, launches)

    ours = [{"name": "TORCH_FR_BUFFER_SIZE", "value": "2000", "origin": "ranktrace"}]
    threads = [{"name": "OMP_NUM_THREADS", "value": "1", "origin": "config"}]
    base, new = side("base", 10, settings=ours), side("new", 13, settings=ours + threads)
    assert compare(base, new, tmp_path / "out") == 1
    step, timed, untimed = rows_of(tmp_path / "out", "speed")
    assert (step["metric"], step["verdict"]) == ("step_time", "worse")
    assert step["cause"] == "OMP_NUM_THREADS unset became 1"
    assert (timed["metric"], timed["verdict"], timed["cause"]) == ("transfer_time", "same", None)
    assert (untimed["op"], untimed["new"]) == ("broadcast", None)
    assert "not timed" in untimed["detail"]


@pytest.mark.parametrize("other", [{"nranks": 4}, {"dtype": "float16"}, {"source": "nsys"}])
def test_nothing_in_common(base, tmp_path, capsys, other):
    new = result(tmp_path / "new", probed(100, factors=[1], route=other, facts=version("2.21.5")))
    assert compare(base, new, tmp_path / "out") == 2
    assert "nothing in common" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_edited_side_is_refused(base, tmp_path, capsys):
    edited = shutil.copytree(base / "public", tmp_path / "edited")
    file = edited / "tables" / "bandwidth.csv"
    file.write_text(file.read_text().replace("100.0", "900.0"))
    assert compare(edited, base, tmp_path / "out") == 2
    assert "bandwidth.csv has changed" in capsys.readouterr().err


def test_other_results_and_other_files_are_not_written_over(base, tmp_path):
    other = result(tmp_path / "other", probed(100, factors=[1]))
    (tmp_path / "site" / "public").mkdir(parents=True)
    (tmp_path / "site" / "public" / "index.html").write_text("mine")
    before = snapshot(tmp_path), snapshot(base)
    for out in (base, base / "public", other, tmp_path / "site"):
        assert compare(base, base, out) == 2
    assert (snapshot(tmp_path), snapshot(base)) == before


def test_a_comparison_is_no_side(base, tmp_path, capsys):
    assert compare(base, base, tmp_path / "one") == 0
    assert compare(tmp_path / "one", base, tmp_path / "two") == 2
    assert "holds no runs" in capsys.readouterr().err


@pytest.mark.parametrize("threshold", ["-1", "nan", "much"])
def test_a_threshold_is_a_percentage(base, tmp_path, capsys, threshold):
    with pytest.raises(SystemExit):
        compare(base, base, tmp_path, f"--threshold={threshold}")
    assert "is no percentage" in capsys.readouterr().err


def test_more_collectives_in_a_step_are_named_as_a_cause(tmp_path):
    def side(name, calls):
        def one(repeat, step_ns):
            marks = [
                {"source": "worker", "rank": 0, "step": n, "start_ns": n * step_ns}
                | {"duration_ns": step_ns}
                for n in range(20)
            ]
            # The recorder has lost the first steps, and a broadcast comes in every tenth.
            times = [
                ("all_reduce", n * step_ns + 1 + k) for n in range(8, 20) for k in range(calls)
            ]
            times.append(("broadcast", 10 * step_ns + 99))
            made = [{"rank": 0, "op": op, "enqueued_ns": time} for op, time in times[1:]]
            return launch(repeat=repeat, steps=marks, collectives=made)

        launches = [one(n, int(calls * 1e6 * factor)) for n, factor in enumerate(JITTER[:3], 1)]
        return result(tmp_path / name, launches)

    assert compare(side("base", 2), side("new", 40), tmp_path / "out") == 1
    (step,) = rows_of(tmp_path / "out", "speed")
    assert step["cause"] == "all_reduce calls_per_step 2 became 40"


def test_a_manifest_that_lost_a_column_is_refused(base, tmp_path, capsys):
    copy = shutil.copytree(base / "public", tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    del manifest["tables"]["runs"]["columns"]["repeat"]
    (copy / "manifest.json").write_text(json.dumps(manifest))
    assert main(["compare", str(base), str(copy), "--out", str(tmp_path / "out")]) == 2
    assert "runs.csv does not have the columns" in capsys.readouterr().err
