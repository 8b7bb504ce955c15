"""The benchmarks, run at a tiny size. No time is judged here."""

import json
import subprocess
import sys

import pytest
from support import ROOT

TINY_WORKLOAD = """
from workloads import small_llama

WORKLOADS = {"tiny": lambda: small_llama(width=64, depth=6, length=128, batch_size=8)}
"""


SCRIPT = """
import multiprocessing, os
from apart import Apart

def settings():
    multiprocessing.Process(target=int).start()
    while True:
        yield os.environ["MALLOC_MMAP_MAX_"]

if __name__ == "__main__":
    variant = Apart(settings, {"MALLOC_MMAP_MAX_": "7"})
    print(variant.measure(), variant.measure(), "MALLOC_MMAP_MAX_" in os.environ)
    variant.close()
"""


def test_outside_the_tests_a_variant_starts_with_its_own_settings(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    variables = {"PYTHONPATH": ROOT / "benchmarks"}
    said = subprocess.check_output([sys.executable, script], env=variables, text=True)
    assert said == "7 7 False\n"


def test_the_yardstick_compares_every_variant(tmp_path, import_benchmark):
    (file := tmp_path / "tiny.py").write_text(TINY_WORKLOAD)
    compare = import_benchmark("yardstick").compare

    rows = compare(f"{file}:tiny", shares=[0.5], rounds=1, set_to_none=True)

    assert list(rows) == ["plain", "checkpoint", "ebbtide 0.5"]
    assert all(row["same_gradients"] for row in rows.values())
    plain, _, ours = rows.values()
    assert ours["offloaded_mib"] + ours["recomputed_mib"] > 0
    assert ours["gradient_mib"] > 0
    assert ours["peak_mib"] < plain["peak_mib"]


def test_whole_iterations_are_measured_under_a_limit(import_benchmark):
    whole = import_benchmark("whole")

    plain, ours = whole.compare("quick", [0.4], rounds=1, threads=1, speeds=(1, 1))

    assert ours["same_bits"] and ours["read_mib"] > 0 and ours["bound"] > 1
    assert ours["peak_mib"] < 0.5 * plain["peak_mib"]


def test_the_manual_wrappers_are_measured_on_a_llama(
    import_benchmark, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "argv", ["", "--workload=dispatch-bound", "--rounds=1"])
    with pytest.raises(SystemExit):
        import_benchmark("by_hand").main()

    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    rows = {name: json.loads(row) for name, row in lines}
    assert list(rows) == ["plain", "checkpoint", "checkpoint_wrapper", "swap_wrapper"]
    assert all(row["same_gradients"] and row["thread_seconds"] for row in rows.values())


def test_the_writes_of_a_loss_are_counted(import_benchmark):
    assert round(import_benchmark("loss_writes").written(3.5, "float32"), 1) == 1


def test_the_frontier_is_measured_and_drawn(tmp_path, import_benchmark):
    (file := tmp_path / "tiny.py").write_text(TINY_WORKLOAD)
    frontier = import_benchmark("frontier")

    targets = [frontier.Target("recompute", 0.6, None)]
    measured = frontier.measure(f"{file}:tiny", targets, rounds=1, peers=[])
    frontier.draw(measured, tmp_path / "plot.svg")

    (ours,) = measured.ours.values()
    assert ours["same_gradients"] and ours["recomputed_mib"] > 0
    assert 0 < ours["blocks_needed"] <= 6
    assert "checkpointing" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("name", ["dispatch-bound", "resnet50", "bert", "vit", "unet"])
def test_a_workload_trains_through_its_blocks(name, import_benchmark):
    workload = import_benchmark("workloads").WORKLOADS[name]()
    workload.model(**workload.batch(1)).loss.backward()
    assert workload.blocks
    assert all(next(block.parameters()).grad is not None for block in workload.blocks)


@pytest.mark.parametrize(
    ("change", "set_to_none", "missed"),
    [
        ({}, False, []),
        ({"peak_mib": 114}, False, ["peak"]),
        ({"peak_mib": 133}, True, []),
        ({"peak_mib": 134}, True, ["peak"]),
        ({"time_ratio": 1.051, "same_gradients": False}, False, ["gradients", "time"]),
    ],
)
def test_a_row_is_held_to_its_targets(change, set_to_none, missed, import_benchmark):
    at_the_limit = {
        "budget_mib": 100,
        "peak_mib": 113,
        "gradient_mib": 20,
        "time_ratio": 1.05,
        "same_gradients": True,
    }
    misses = import_benchmark("targets").misses
    assert misses(at_the_limit | change, 1.05, set_to_none) == missed
