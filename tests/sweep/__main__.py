"""The command line: `python -m sweep`, from tests/."""

import argparse
import importlib
import os
import sys
import warnings
from collections import Counter

import torch

from ebbtide import OffloadSession

from .compare import ALMOST_NOTHING
from .isolation import verdicts

FAMILIES = ("architectures", "lora", "operators", "modules")


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="cargo xtask sweep",
        description="Compare programs' bits with and without a session.",
    )
    parser.add_argument("family", nargs="?", choices=FAMILIES, help="default: all")
    parser.add_argument("--planner", default="joint", help="default: joint")
    parser.add_argument("--quick", action="store_true", help="the part that CI runs")
    parser.add_argument("--only", default="", help="programs with this in their name")
    parser.add_argument("--verbose", action="store_true", help="list every program")
    return parser.parse_args()


def sweep(name, options):
    """Prints the family's failures and counts, and says whether it passed."""
    family = importlib.import_module(f".{name}", __package__)
    programs = family.programs(options.quick)
    chosen = {key: build for key, build in programs.items() if options.only in key}
    counts = Counter()
    for verdict in verdicts(chosen, options.planner):
        counts[verdict.outcome] += 1
        if options.verbose or verdict.outcome == "failed":
            print(f"  {verdict.outcome} {verdict.name} {verdict.reason}", flush=True)
    moved = counts["moved"] + counts["reran"]
    print(
        f"{name}: {len(chosen)} programs, {moved} moved bytes "
        f"({counts['reran']} by rerunning ops), "
        f"{counts['unmoved']} saved no activation, {counts['skipped']} skipped, "
        f"{counts['failed']} failed",
        flush=True,
    )
    least = family.QUICK_LEAST_MOVED if options.quick else family.LEAST_MOVED
    if not options.only and moved < least:
        print(f"  at least {least} should move bytes; --verbose gives the reasons")
        return False
    if (
        not options.only
        and options.planner == "recompute"
        and counts["reran"] < least / 2
    ):
        print("  at least half of those should rerun ops")
        return False
    return not counts["failed"]


def main():
    options = parse_arguments()
    os.environ.update(HF_HUB_OFFLINE="1", TRANSFORMERS_VERBOSITY="critical")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Compiles the shim now, where that cannot be taken for a hang.
    OffloadSession(ALMOST_NOTHING).close()
    names = [options.family] if options.family else FAMILIES
    passed = [sweep(name, options) for name in names]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
