"""Run by torchrun with two processes, whose budgets differ: so do their block reruns.

A wrong bit fails at once, and a collective that one rank alone issued would too. Each
rank writes its stats to a folder, as JSON.
"""

import dataclasses
import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from blocks.programs import Gated, Layer, Stack, twins_of
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

# Both ranks must take the same number of steps, so neither can wait to settle.
STEPS = 4


class Ranked(Stack):
    def __init__(self):
        super().__init__()
        self.inputs += dist.get_rank()


class Replicated(Ranked):
    def __init__(self):
        super().__init__()
        self.layers = nn.parallel.DistributedDataParallel(nn.Sequential(*self.layers))

    def forward(self):
        return self.layers(self.inputs).sum()


class Sharded(Ranked):
    def __init__(self):
        super().__init__()
        mesh = init_device_mesh("cpu", (2,))
        for module in [*self.prepared(), self]:
            fully_shard(module, mesh=mesh)

    def prepared(self):
        return self.layers


class ShardedAndCompiled(Sharded):
    layer = Gated
    # With room for what the compiler adds to the process.
    budget_mb = 40

    def prepared(self):
        for layer in self.layers:
            layer.compile(backend="aot_eager")
        return self.layers


class ShardedWithin(Sharded):
    """When the block is due, the weights of its first part are still sharded."""

    def prepared(self):
        return [layer.linear for layer in self.layers]


class Reducing(Layer):
    def forward(self, x):
        mean = x.detach().mean(0)
        dist.all_reduce(mean)
        return super().forward(x - mean)


class ReducingFunctionally(Layer):
    def forward(self, x):
        mean = functional.all_reduce(x.detach().mean(0), "sum", dist.group.WORLD)
        return super().forward(x - mean.wait())


def run(program):
    twins = twins_of(program)
    twins.rebudget(twins.managed.program.budget_mb + 12 * dist.get_rank())
    return [dataclasses.asdict(twins.step()) for _ in range(STEPS)][-1]


def main(folder):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    torch.set_num_threads(1)
    programs = [Replicated, Sharded, ShardedAndCompiled, ShardedWithin]
    for layer in (Reducing, ReducingFunctionally):
        programs.append(type(layer.__name__, (Ranked,), {"layer": layer}))
    report = {program.__name__: run(program) for program in programs}
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
