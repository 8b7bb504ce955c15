"""Check that the cost per op stays flat when a model is ten times as deep.

The layers are tiny, so that bookkeeping shows. Times are the CPU time of the training
thread, with planning included, as ratios to the plain step of the same round.
"""

import argparse
import contextlib
import statistics
import time
from contextlib import AbstractContextManager

import torch
from torch import nn
from yardstick import positive

from ebbtide import OffloadConfig, OffloadSession

MIB = 2**20
PLAIN = contextlib.nullcontext()
ROWS, WIDTH = 256, 16
BUDGET_SHARE = 0.5
# The first replays are timed again, and may be planned again.
SETTLING_STEPS = 3
TIMED_REPLAYS = 9
LINE = "{:8} {:8} {:>6} {:>15} {:>7} {:>7} {:>10}"
HEADINGS = "planner,weights,depth,plain us/layer,warmup,replay,moved MiB"


def step_seconds(scope: AbstractContextManager[object], model: nn.Module) -> float:
    batch = torch.randn(ROWS, WIDTH, requires_grad=True)
    model.zero_grad()
    started = time.thread_time()
    with scope:
        model(batch).sum().backward()
    return time.thread_time() - started


def new_session(budget_mb: float, planner: str) -> OffloadSession:
    config = OffloadConfig(
        budget_mb, planner=planner, min_storage_bytes=0, device="cpu"
    )
    return OffloadSession(config)


def measure(planner: str, weights: str, depth: int, rounds: int) -> str:
    # The norm keeps gradients away from denormal numbers, which are slow.
    layers = (
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Tanh())
        for _ in range(depth)
    )
    model = nn.Sequential(*layers).requires_grad_(weights == "trained")
    roomy = new_session(2**20, planner)
    step_seconds(roomy, model)
    budget_mb = BUDGET_SHARE * roomy.stats().unmanaged_peak_bytes / MIB
    roomy.close()

    plains, warmups, replays = [], [], []
    for _ in range(rounds):
        plains.append(min(step_seconds(PLAIN, model) for _ in range(3)))
        session = new_session(budget_mb, planner)
        warmups.append(step_seconds(session, model) / plains[-1])
        for _ in range(SETTLING_STEPS):
            step_seconds(session, model)
        replays += [
            step_seconds(session, model) / step_seconds(PLAIN, model)
            for _ in range(TIMED_REPLAYS)
        ]
        stats = session.stats()
        session.close()
        moved = stats.offloaded_bytes + stats.recomputed_bytes
        if not (stats.replayed and moved):
            raise SystemExit(f"depth {depth} replayed no move; raise --depth")
    return LINE.format(
        planner,
        weights,
        depth,
        f"{statistics.median(plains) / depth * 1e6:.0f}",
        f"{statistics.median(warmups):.2f}",
        f"{statistics.median(replays):.2f}",
        f"{moved / MIB:.1f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=positive, default=50)
    parser.add_argument("--rounds", type=positive, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(LINE.format(*HEADINGS.split(",")))
    for planner in ["overlap", "joint"]:
        for weights in ["trained", "frozen"]:
            for depth in [options.depth, 10 * options.depth]:
                print(measure(planner, weights, depth, options.rounds), flush=True)


if __name__ == "__main__":
    main()
