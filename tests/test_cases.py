"""Programs of kinds that broke other offloaders, each compared bit for bit."""

import os
from pathlib import Path

import pytest
import warm

CASES = Path(__file__).parent / "cases"
PLANNERS = ["joint", "greedy", "overlap", "recompute"]


@pytest.mark.parametrize("file", sorted(it.name for it in CASES.glob("cases_*.py")))
def test_every_case_passes(file):
    options = ["--planner", *PLANNERS, "--budget-mb", "2", "8"]
    options += [] if file == "cases_memory.py" else ["--roomy"]
    # `cargo xtask package` tries the newest torch with the default planner alone.
    options = [] if "EBBTIDE_ONE_SETTING" in os.environ else options
    warm.python(CASES / "harness.py", CASES / file, *options)
