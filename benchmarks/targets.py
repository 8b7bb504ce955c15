"""Measure every workload with the yardstick and judge it against ebbtide's targets.

To measure one workload at budgets of your own: `cargo xtask bench WORKLOAD --help`.
"""

import argparse
import sys
from dataclasses import dataclass

from yardstick import Row, common_options, compare, positive

EVERYTHING_FITS = 100.0


@dataclass(frozen=True)
class Target:
    """The step time allowed, against plain, at each share of the plain peak."""

    time_ratios: dict[float, float]
    rounds: int = 20


TARGETS = {
    "llama": Target({0.5: 1.05, 0.25: 1.10}),
    "distilgpt2": Target({0.5: 1.08}),
    "resnet50": Target({0.5: 1.08}),
    "bert": Target({0.5: 1.08}),
    "vit": Target({0.5: 1.08}),
    "unet": Target({0.5: 1.08}),
    "dispatch-bound": Target({EVERYTHING_FITS: 1.05}, rounds=200),
}

LINE = "{:15} {:12} {:>7} {:>7} {:>7} {:>8} {:>6} {:>6} {:>7} {:>7}  {}"
HEADINGS = "workload variant budget peak allowed seconds ratio target moved stall"


def allowed_peak_mib(row: Row, set_to_none: bool) -> float:
    return 1.05 * row["budget_mib"] + 8 + (row["gradient_mib"] if set_to_none else 0)


def misses(row: Row, time_ratio: float, set_to_none: bool) -> list[str]:
    """Name the targets that one of ebbtide's rows misses."""
    met = {
        "gradients": row["same_gradients"],
        "peak": row["peak_mib"] <= allowed_peak_mib(row, set_to_none),
        "time": row["time_ratio"] <= time_ratio,
    }
    return [name for name, is_met in met.items() if not is_met]


def print_peer(workload: str, name: str, row: Row) -> None:
    cells = ["", row["peak_mib"], "", f"{row['seconds']:.4f}"]
    cells += [f"{row['time_ratio']:.3f}", "", "", "", ""]
    print(LINE.format(workload, name, *cells).rstrip())


def judge(workload: str, args: argparse.Namespace) -> bool:
    """Measure one workload, print its rows, and return whether all met the targets."""
    target = TARGETS[workload]
    shares, rounds = list(target.time_ratios), args.rounds or target.rounds
    rows = compare(workload, shares, rounds, args.planner, args.set_to_none)
    for peer in ("plain", "checkpoint"):
        print_peer(workload, peer, rows[peer])
    all_met = True
    for share, time_ratio in target.time_ratios.items():
        row = rows[f"ebbtide {share}"]
        missed = misses(row, time_ratio, args.set_to_none)
        all_met &= not missed
        cells = [
            "ebbtide fits" if share == EVERYTHING_FITS else f"ebbtide {share:.0%}",
            row["budget_mib"],
            row["peak_mib"],
            f"{allowed_peak_mib(row, args.set_to_none):.0f}",
            f"{row['seconds']:.4f}",
            f"{row['time_ratio']:.3f}",
            f"{time_ratio:.2f}",
            f"{row['offloaded_mib'] + row['recomputed_mib']:.0f}",
            f"{row['stall_seconds']:.3f}",
            f"MISSED {', '.join(missed)}" if missed else "met",
        ]
        print(LINE.format(workload, *cells), flush=True)
    return all_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, parents=[common_options()])
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=positive, help="timed steps (20, or 200)")
    args = parser.parse_args()
    print("Memory is in MiB. Ratio is step time against plain; stall is in seconds.")
    print(LINE.format(*HEADINGS.split(), "verdict"), flush=True)
    if missed := [workload for workload in args.only if not judge(workload, args)]:
        sys.exit(f"Targets were missed on {', '.join(missed)}.")


if __name__ == "__main__":
    main()
