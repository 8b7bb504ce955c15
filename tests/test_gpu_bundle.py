"""The bundle's run.py, rehearsed on the CPU at a tiny size. No time is judged here."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

FEW_STEPS = ("--untimed-steps=2", "--steps=1", "--shares=0.25")


def run(out, *arguments):
    return subprocess.run(
        [sys.executable, ROOT / "gpu/run.py", "--out", out, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        check=False,
    )


def rehearse(out, part, *arguments):
    result = run(out, part, "--device=cpu", "--", *arguments)
    assert result.returncode == 0, result.stdout
    assert result.stdout.endswith("Nothing ran on a GPU.\n")
    summary = json.loads((out / "summary.json").read_text())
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
    assert (tmp_path / "processes.log").read_text().count("... ok") == 3


def test_a_part_that_overruns_is_stopped_and_fails(tmp_path):
    result = run(tmp_path, "machine", "--device=cpu", "--limit=0")
    assert result.returncode != 0
    assert "over --limit" in result.stdout and "FAILED: machine" in result.stdout


def test_a_part_that_succeeds_without_doing_anything_fails(tmp_path):
    result = run(tmp_path, "machine", "--device=cpu", "--", "--help")
    assert result.returncode != 0
    assert "FAILED: machine" in result.stdout


def test_the_run_fails_without_a_gpu(tmp_path):
    result = run(tmp_path)
    assert result.returncode != 0
    assert "no GPU test ran" in result.stdout
