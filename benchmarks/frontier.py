"""Measure step time against memory for ebbtide and for checkpointing, and plot both.

It judges the targets for reruns too. The method is the yardstick's, in one run.
"""

import argparse
import bisect
import functools
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from targets import allowed_peak_mib
from yardstick import (
    KEEP_FREED_MEMORY,
    UNTIMED_ROUNDS,
    Row,
    Variant,
    Worker,
    load_workload,
    lowest_peak_mib,
    positive,
    take_turns,
)

PLOT = Path(__file__).parents[1] / "docs" / "frontier.svg"
PREDICTION_TOLERANCE = 0.10


@dataclass(frozen=True)
class Target:
    """With no time ratio, it must beat checkpointing under the same budget."""

    planner: str
    share: float
    time_ratio: float | None
    may_offload: bool = True


TARGETS = [
    Target("joint", 0.5, 1.05),
    Target("joint", 0.25, 1.10),
    Target("joint", 0.15, 1.12),
    Target("recompute", 0.5, 1.10, may_offload=False),
    Target("recompute", 0.35, None),
]
# Shares of the blocks to checkpoint, beside what the targets need.
PEERS = [0.5, 1.0]


@dataclass(frozen=True)
class Frontier:
    # By the number of blocks checkpointed: zero is the plain step.
    peers: dict[int, Row]
    ours: dict[Target, Row]


def our_row(worker: Worker, plain: Worker) -> Row:
    timed = worker.steps[UNTIMED_ROUNDS:]
    predictions = (step.session["predicted_seconds"] / step.seconds for step in timed)
    return worker.row(plain, None) | {
        "offloaded_mib": max(step.session["offloaded_mib"] for step in timed),
        "predicted_ratio": round(statistics.median(predictions), 3),
    }


def measure(
    workload: str, targets: list[Target], rounds: int, peers: list[float]
) -> Frontier:
    variant = functools.partial(Variant, workload, False)
    peak = functools.cache(lambda blocks: lowest_peak_mib(variant(blocks)))
    depth = len(load_workload(workload).blocks)
    budgets = {target: int(target.share * peak(0)) for target in targets}
    needed = {
        target: bisect.bisect_left(range(depth), -budget, key=lambda n: -peak(n))
        for target, budget in budgets.items()
        if target.time_ratio is None
    }
    counts = sorted({0, *needed.values(), *(round(share * depth) for share in peers)})
    peaks = {blocks: peak(blocks) for blocks in counts}
    theirs = {blocks: Worker(variant(blocks), KEEP_FREED_MEMORY) for blocks in counts}
    ours = {
        target: Worker(variant(budget_mib=budget, planner=target.planner), {})
        for target, budget in budgets.items()
    }
    take_turns([*theirs.values(), *ours.values()], rounds)
    return Frontier(
        {n: worker.row(theirs[0], peaks[n]) for n, worker in theirs.items()},
        {
            target: our_row(worker, theirs[0]) | {"blocks_needed": needed.get(target)}
            for target, worker in ours.items()
        },
    )


def misses(target: Target, frontier: Frontier) -> list[str]:
    row = frontier.ours[target]
    allowed = target.time_ratio or frontier.peers[row["blocks_needed"]]["time_ratio"]
    met = {
        "gradients": row["same_gradients"],
        "peak": row["peak_mib"] <= allowed_peak_mib(row, set_to_none=False),
        "time": row["time_ratio"] <= allowed,
        "offloading": target.may_offload or row["offloaded_mib"] == 0,
        "prediction": abs(row["predicted_ratio"] - 1) <= PREDICTION_TOLERANCE,
    }
    return [name for name, is_met in met.items() if not is_met]


def draw(frontier: Frontier, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    plain = frontier.peers[0]
    lines = {"checkpointing, layer by layer": list(frontier.peers.values())}
    for target, row in frontier.ours.items():
        lines.setdefault(f"ebbtide, {target.planner}", [plain]).append(row)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for (label, rows), marker in zip(lines.items(), "so^", strict=False):
        points = sorted((row["peak_mib"], row["median_ratio"]) for row in rows)
        axes.plot(*zip(*points, strict=True), marker=marker, label=label)
    axes.set(
        xlabel="peak memory, MiB", ylabel="median step time, against plain", xlim=0
    )
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ebbtide"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="cargo xtask plot", description=__doc__)
    parser.add_argument("--rounds", type=positive, default=20, help="timed steps")
    parser.add_argument("-o", "--output", type=Path, default=PLOT, help="the picture")
    args = parser.parse_args()
    frontier = measure("llama", TARGETS, args.rounds, PEERS)
    for blocks, row in frontier.peers.items():
        print(f"{blocks} layers checkpointed: {row}")
    missed = {target: misses(target, frontier) for target in TARGETS}
    for target, names in missed.items():
        verdict = f"MISSED {', '.join(names)}" if names else "met"
        row = frontier.ours[target]
        print(f"{target.planner} at {target.share:.0%}: {verdict}: {row}")
    draw(frontier, args.output)
    if any(missed.values()):
        sys.exit("Targets were missed.")


if __name__ == "__main__":
    main()
