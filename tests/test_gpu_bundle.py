"""The bundle's run.py, rehearsed on the CPU at a tiny size. No time is judged here."""

import json
import os
import runpy
import select
import shutil
import signal
import subprocess
import sys

import pytest
import warm
from support import ROOT

FEW_STEPS = ("--untimed-steps=2", "--steps=1", "--shares=0.25")


def run(out, *arguments):
    script = ROOT / "gpu/run.py"
    return warm.python(
        script, "--out", out, *arguments, check=False, CUDA_VISIBLE_DEVICES=""
    )


def summary_in(out):
    return json.loads((out / "summary.json").read_text())


def statuses_in(out):
    return {name: part["status"] for name, part in summary_in(out)["parts"].items()}


def rehearse(out, part, *arguments):
    result = run(out, part, "--device=cpu", "--", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("Nothing ran on a GPU.\n")
    summary = summary_in(out)
    assert not summary["passed_on_gpu"]
    return summary["parts"][part].get("figures")


@pytest.mark.parametrize(
    ("workload", "peers"),
    [
        ("llama-chunked", ["checkpoint", "selective", "save_on_cpu"]),
        ("vit", ["compile 0.5"]),
    ],
)
def test_a_benchmark_compares_ebbtide_with_its_peers(tmp_path, workload, peers):
    figures = rehearse(tmp_path, workload, *FEW_STEPS, "--peers", *peers)
    rows, targets = figures["rows"], figures["targets"]
    assert targets["identical gradients"]
    ours = rows["ebbtide 0.25"]
    assert ours["recomputed_mib"] + ours["offloaded_mib"] > 0
    for peer in peers:
        assert rows[f"ebbtide as {peer}"]["budget_mib"] == rows[peer]["activation_mib"]
        assert f"faster than {peer}" in targets


def test_the_audit_reports_what_it_could_not_reach(tmp_path):
    figures = rehearse(tmp_path, "audit", "aten::gelu")
    assert figures["poison_works"] and not figures["listed_but_unsafe"]
    assert "aten::cudnn_batch_norm" in figures["got_no_sample"]
    assert "aten::gelu" not in figures["got_no_sample"]


def test_the_checks_in_their_own_processes(tmp_path):
    rehearse(tmp_path, "processes")
    assert (tmp_path / "log.txt").read_text().count("... ok") == 4


def test_a_part_that_overruns_is_stopped_and_fails(tmp_path):
    result = run(tmp_path, "machine", "--device=cpu", "--limit=0")
    assert result.returncode != 0
    assert "over --limit" in result.stdout and "FAILED: machine" in result.stdout
    assert statuses_in(tmp_path) == {"machine": "killed"}


ENDLESS_PART = """
import os, pathlib, subprocess
pathlib.Path(os.environ["OUT"], "figures.json").write_text('{"so_far": 1}')
with open(pathlib.Path(__file__).parents[1] / "fifo", "w") as fifo:
    child = subprocess.Popen(["sleep", "600"], stdout=fifo)
print("halfway", end="")
child.wait()
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_cut_short_says_how_far_it_came(tmp_path, ending):
    bundle, out, fifo = (tmp_path / name for name in ("bundle", "out", "fifo"))
    shutil.copytree(ROOT / "gpu", bundle, ignore=shutil.ignore_patterns("stand_in"))
    (bundle / "benchmark.py").write_text(ENDLESS_PART)
    os.mkfifo(fifo)
    pipe = os.open(fifo, os.O_RDONLY | os.O_NONBLOCK)
    command = [sys.executable, bundle / "run.py", "first", "audit", "--device=cpu"]
    with subprocess.Popen([*command, "--out", out], stdout=subprocess.PIPE) as process:
        said = b""
        while b"halfway" not in said:
            text = process.stdout.read1()
            assert text, said
            said += text
        process.send_signal(ending)

    assert statuses_in(out) == {
        "machine": "passed",
        "llama-short": "running",
        "audit": "not run",
    }
    assert summary_in(out)["parts"]["llama-short"]["figures"] == {"so_far": 1}
    assert (out / "log.txt").read_bytes() == said
    assert sorted(path.name for path in out.iterdir()) == ["log.txt", "summary.json"]
    # The pipe ends when the last process that could write to it has.
    assert select.select([pipe], [], [], 60)[0], "the part's child lives on"
    os.close(pipe)


@pytest.mark.parametrize("ran_on", ["gpu", "stand-in", "cpu"])
@pytest.mark.parametrize("first_status", ["passed", "failed", "killed"])
def test_only_a_whole_selection_on_a_gpu_counts(tmp_path, ran_on, first_status):
    new_results = runpy.run_path(ROOT / "gpu/results.py")["Results"]
    (tmp_path / "summary.json").write_text('{"passed_on_gpu": true}')
    results = new_results(tmp_path, {"ran_on": ran_on}, ["one", "two"])
    for name, status in {"one": first_status, "two": "passed"}.items():
        assert not summary_in(tmp_path)["passed_on_gpu"]
        results.start(name, tmp_path / name)
        assert not summary_in(tmp_path)["passed_on_gpu"]
        results.finish(status)
    has_passed = (ran_on, first_status) == ("gpu", "passed")
    assert summary_in(tmp_path)["passed_on_gpu"] == has_passed


def test_a_part_that_succeeds_without_doing_anything_fails(tmp_path):
    result = run(tmp_path, "machine", "--device=cpu", "--", "--help")
    assert result.returncode != 0
    assert "FAILED: machine" in result.stdout


def test_the_run_fails_without_a_gpu(tmp_path):
    result = run(tmp_path)
    assert result.returncode != 0
    assert "no GPU test ran" in result.stderr
