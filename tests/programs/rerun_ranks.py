"""Run by torchrun with two processes: reruns beside collectives, which write unsaid.

A wrong bit fails at once. Each rank writes its stats to a folder, as JSON.
"""

import dataclasses
import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from twins import Chain, Twins

# Both ranks must take the same number of steps, so neither can wait to settle.
STEPS = 6


class Ranked(Chain):
    def __init__(self):
        super().__init__()
        self.inputs += dist.get_rank()


class ReducesActivation(Ranked):
    def block(self, hidden):
        hidden = super().block(hidden)
        if self.is_armed:
            dist.all_reduce(hidden.detach())
        return hidden


class ReducesBias(Ranked):
    def strike(self):
        dist.all_reduce(self.addend.detach())


class Sharded(Ranked):
    """Each layer's weights are freed after its forward, and gathered again."""

    depth = 10
    budget_mb = 20

    def __init__(self):
        super().__init__()
        mesh = init_device_mesh("cpu", (2,))
        layers = (
            nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.SiLU())
            for _ in range(self.depth)
        )
        self.layers = nn.Sequential(*layers)
        for module in [*self.layers, self.layers]:
            fully_shard(module, mesh=mesh)

    def forward(self):
        return self.layers(self.inputs * self.gain).sum()


def run(program, is_late):
    twins = Twins(program)
    for _ in range(STEPS if is_late else 0):
        twins.step()
    twins.arm()
    for _ in range(1 if is_late else STEPS):
        stats = twins.step()
    names = ("aten::add", "aten::addmm")
    rerunnable = sorted(set().union(*map(twins.rerunnable, names)))
    return dataclasses.asdict(stats) | {"rerunnable": rerunnable}


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    torch.set_num_threads(1)
    report = {
        "activation": run(ReducesActivation, is_late=False),
        "late activation": run(ReducesActivation, is_late=True),
        "bias": run(ReducesBias, is_late=False),
        "late bias": run(ReducesBias, is_late=True),
        "fsdp2": run(Sharded, is_late=False),
    }
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
