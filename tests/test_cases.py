"""Programs of kinds that broke other offloaders, each compared bit for bit."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "cases"
EVERYTHING_FITS = 4096
PLANNERS = ["greedy", "overlap", "recompute", "joint"]
# When everything fits, every planner gives the same empty plan.
SETTINGS = [*itertools.product(PLANNERS, [2, 8]), ("joint", EVERYTHING_FITS)]


@pytest.mark.parametrize(("planner", "budget_mb"), SETTINGS)
def test_every_case_passes(planner, budget_mb):
    files = sorted(CASES.glob("cases_*.py"))
    if budget_mb == EVERYTHING_FITS:
        files.remove(CASES / "cases_memory.py")
    options = ["--planner", planner, "--budget-mb", str(budget_mb)]
    result = subprocess.run(
        [sys.executable, CASES / "harness.py", *files, *options],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
