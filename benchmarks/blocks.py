"""Measure block reruns against checkpointing and offloading, and judge their targets.

The method is the yardstick's, in one run for each workload.
"""

import argparse
import sys

from frontier import Frontier, Target, measure
from targets import allowed_peak_mib
from yardstick import positive

WORKLOADS = ["compiled-llama", "fused-llama"]
SHARES = [0.5, 0.3]
# Plain against plain agrees this well after 20 rounds.
NOISE = 1.03
TARGETS = [
    Target("recompute", 0.3, None, may_offload=False),
    *(Target(name, share, None) for share in SHARES for name in ("joint", "overlap")),
]


def misses(target: Target, frontier: Frontier) -> list[str]:
    row = frontier.ours[target]
    met = {
        "gradients": row["same_gradients"],
        "peak": row["peak_mib"] <= allowed_peak_mib(row, set_to_none=False),
        "offloading": target.may_offload or row["offloaded_mib"] == 0,
    }
    if target.planner == "joint":
        seconds = row["median_ratio"]
        overlap = frontier.ours[Target("overlap", target.share, None)]
        checkpointing = frontier.peers[row["blocks_needed"]]
        met["checkpointing"] = seconds < checkpointing["median_ratio"]
        met["overlap"] = seconds <= NOISE * overlap["median_ratio"]
    return [name for name, is_met in met.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--rounds", type=positive, default=20, help="timed steps")
    args = parser.parse_args()
    has_missed = False
    for workload in args.workloads:
        frontier = measure(workload, TARGETS, args.rounds, peers=[])
        for blocks, row in frontier.peers.items():
            print(f"{workload}, {blocks} layers checkpointed: {row}")
        for target, row in frontier.ours.items():
            missed = misses(target, frontier)
            verdict = f"MISSED {', '.join(missed)}" if missed else "met"
            label = f"{workload}, {target.planner} at {target.share:.0%}"
            print(f"{label}: {verdict}: {row}", flush=True)
            has_missed |= bool(missed)
    if has_missed:
        sys.exit("Targets were missed.")


if __name__ == "__main__":
    main()
