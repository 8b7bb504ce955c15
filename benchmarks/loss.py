"""Measure the chunked loss beside the plain one, forward and backward, on CPU.

It uses the yardstick's processes and its peak, with no session, and fails if a target
is missed. The peak includes the gradients of the weight and of the hidden states.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from workloads import Workload
from yardstick import (
    KEEP_FREED_MEMORY,
    Variant,
    Worker,
    lowest_peak_mib,
    positive,
    take_turns,
)

from ebbtide import chunked_cross_entropy

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

# Tokens, features and classes.
SIZES = {"gpt2": (2048, 768, 50257), "tiny": (1024, 32, 4096)}


def plain_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(hidden @ weight.T, labels)


class Head(nn.Linear):
    def __init__(self, loss: Loss, features: int, classes: int) -> None:
        super().__init__(features, classes, bias=False)
        self.loss = loss

    def forward(self, hidden: Tensor, labels: Tensor) -> SimpleNamespace:
        return SimpleNamespace(loss=self.loss(hidden, self.weight, labels))


def workload(loss: Loss, tokens: int, features: int, classes: int) -> Workload:
    def batch(size: int) -> dict[str, Any]:
        hidden = torch.randn(size, features, requires_grad=True)
        return {"hidden": hidden, "labels": torch.randint(classes, (size,))}

    return Workload(Head(loss, features, classes), [], batch, tokens)


LOSSES = {"plain": plain_cross_entropy, "chunked": chunked_cross_entropy}
WORKLOADS = {
    f"{size} {name}": partial(workload, loss, *shape)
    for size, shape in SIZES.items()
    for name, loss in LOSSES.items()
}


def gradient_error(size: str) -> float:
    """The largest relative distance between the two losses' gradients."""
    gradients = []
    for name in LOSSES:
        torch.manual_seed(0)
        work = WORKLOADS[f"{size} {name}"]()
        batch = work.batch(work.batch_size)
        trained = batch["hidden"], work.model.weight
        gradients.append(torch.autograd.grad(work.model(**batch).loss, trained))
    pairs = zip(*gradients, strict=True)
    return max((ours.dist(plain) / plain.norm()).item() for plain, ours in pairs)


def measure(size: str, rounds: int) -> dict[str, Any]:
    variants = [Variant(f"{__file__}:{size} {name}", True) for name in LOSSES]
    plain_peak, peak = map(lowest_peak_mib, variants)
    plain, ours = workers = [Worker(each, KEEP_FREED_MEMORY) for each in variants]
    take_turns(workers, rounds)
    return {
        "plain_peak_mib": round(plain_peak),
        "peak_mib": round(peak),
        "peak_ratio": round(peak / plain_peak, 3),
        "plain_seconds": round(min(plain.seconds), 4),
        "seconds": round(min(ours.seconds), 4),
        "time_ratio": round(ours.time_ratio(plain), 3),
        "median_ratio": round(ours.median_ratio(plain), 3),
        "gradient_error": gradient_error(size),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="gpt2", choices=SIZES)
    parser.add_argument("--rounds", type=positive, default=10, help="timed steps")
    args = parser.parse_args()

    row = measure(args.size, args.rounds)
    row["meets_target"] = (
        row["peak_ratio"] <= 0.25
        and row["time_ratio"] <= 1.3
        and row["gradient_error"] <= 1e-5
    )
    print(json.dumps(row))
    sys.exit(not row["meets_target"])


if __name__ == "__main__":
    main()
