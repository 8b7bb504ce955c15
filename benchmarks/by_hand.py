"""Measure the manual API on every layer, beside plain PyTorch and its checkpointing.

It uses the yardstick's processes and its peak, and fails if a target is missed. Both
kinds of checkpointing get the allocator settings that show them at their best.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from workloads import WORKLOADS as MODELS
from workloads import Workload
from yardstick import (
    EVERY_BLOCK,
    KEEP_FREED_MEMORY,
    Variant,
    Worker,
    lowest_peak_mib,
    positive,
    take_turns,
)

from ebbtide import activation_memory

# Two processes that do the same differ by this much.
PEAK_NOISE_MIB = 2


def wrapped(model: str, wrap: Callable[[nn.Module], nn.Module]) -> Workload:
    workload = MODELS[model]()
    wrappers = {block: wrap(block) for block in workload.blocks}
    for parent in list(workload.model.modules()):
        for name, child in list(parent.named_children()):
            if child in wrappers:
                setattr(parent, name, wrappers[child])
    if wrap is activation_memory.swap_wrapper:
        for first, second in itertools.pairwise(wrappers.values()):
            activation_memory.SwapManager().set_forward_prefetch_layer(first, second)
    return workload


WRAPPERS = (activation_memory.checkpoint_wrapper, activation_memory.swap_wrapper)
WORKLOADS = {
    f"{model} {wrap.__name__}": lambda model=model, wrap=wrap: wrapped(model, wrap)
    for model in MODELS
    for wrap in WRAPPERS
}


def measure(model: str, rounds: int) -> dict[str, dict[str, Any]]:
    checkpointed, swapped = (
        Variant(f"{__file__}:{model} {wrap.__name__}", False) for wrap in WRAPPERS
    )
    peers = {
        "plain": Variant(model, False),
        "checkpoint": Variant(model, False, EVERY_BLOCK),
        "checkpoint_wrapper": checkpointed,
    }
    peaks = {name: lowest_peak_mib(peer) for name, peer in peers.items()}
    workers = {name: Worker(peer, KEEP_FREED_MEMORY) for name, peer in peers.items()}
    workers["swap_wrapper"] = Worker(swapped, {})
    take_turns(list(workers.values()), rounds)
    return {
        name: worker.row(workers["plain"], peaks.get(name))
        for name, worker in workers.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", default="llama", choices=MODELS)
    parser.add_argument("--rounds", type=positive, default=20, help="timed steps")
    args = parser.parse_args()

    rows = measure(args.workload, args.rounds)
    plain, theirs, ours, swapped = rows.values()
    ours["meets_target"] = (
        ours["same_gradients"]
        and ours["seconds"] <= 1.03 * theirs["seconds"]
        and ours["peak_mib"] <= theirs["peak_mib"] + PEAK_NOISE_MIB
    )
    swapped["meets_target"] = (
        swapped["same_gradients"]
        and swapped["time_ratio"] <= 1.15
        and swapped["peak_mib"] <= 0.35 * plain["peak_mib"]
    )
    for name, row in rows.items():
        print(f"{name:18}", json.dumps(row))
    sys.exit(not (ours["meets_target"] and swapped["meets_target"]))


if __name__ == "__main__":
    main()
