"""A pipeline schedule that reruns in bubbles, and splits backward into two passes.

A stage reruns a microbatch while it would otherwise wait for the next stage's gradient.
Its input-gradient pass, which the stage before it waits for, and its weight-gradient
pass, which nobody waits for, then share that rerun.

The stages take turns in one process here. In a real pipeline each row of the schedule
is one rank's, and the two dictionaries are sends and receives.
"""

import collections
import copy
import json

import torch
from torch import nn

from ebbtide.activation_memory import (
    checkpoint_wrapper,
    clear_recompute_session,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)

# Forward, Rerun, Input gradient and Weight gradient of microbatches 0 to 3, by tick.
# Without reruns, the first stage would be idle where it has R0, and so on. The last
# stage never waits for a gradient, and so has no checkpoints.
SCHEDULE = [
    "F0 F1 F2 F3 R0 R1 I0 W0 I1 R2 W1 I2 R3 W2 I3 W3",
    ".. F0 F1 R0 F2 I0 R1 I1 F3 R2 I2 R3 I3 W0 W1 W2 W3",
    ".. .. F0 I0 F1 I1 W0 F2 I2 F3 I3 W1 W2 W3",
]
ACTIONS = {"F": "forward", "R": "rerun", "I": "input_gradient", "W": "weight_gradient"}
MICROBATCHES = 4
WIDTH = 64

activations: dict[tuple[int, int], torch.Tensor] = {}
gradients: dict[tuple[int, int], torch.Tensor] = {}


class Stage:
    def __init__(self, rank: int, layers: nn.Sequential) -> None:
        self.rank = rank
        self.is_last = rank == len(SCHEDULE) - 1
        self.layers = layers
        if not self.is_last:
            self.layers = nn.Sequential(*map(checkpoint_wrapper, layers))
        self.graphs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.handles: dict[int, list[object]] = {}

    def forward(self, microbatch: int) -> None:
        x = activations.pop((self.rank, microbatch)).requires_grad_()
        with recompute_handle_collector_ctx() as self.handles[microbatch]:
            y = self.layers(x)
        if self.is_last:
            y = y.square().mean()
            gradients[self.rank, microbatch] = torch.ones(())
        else:
            activations[self.rank + 1, microbatch] = y.detach()
        self.graphs[microbatch] = x, y

    def rerun(self, microbatch: int) -> None:
        for handle in self.handles.pop(microbatch):
            recompute_handle(handle, (self.rank, microbatch))

    def input_gradient(self, microbatch: int) -> None:
        key, (x, y) = (self.rank, microbatch), self.graphs[microbatch]
        with recompute_session_ctx(key, retain_on_unpack=True):
            (dx,) = torch.autograd.grad(y, x, gradients[key], retain_graph=True)
        gradients[self.rank - 1, microbatch] = dx

    def weight_gradient(self, microbatch: int) -> None:
        key, (_, y) = (self.rank, microbatch), self.graphs.pop(microbatch)
        with recompute_session_ctx(key):
            y.backward(gradients.pop(key), inputs=list(self.layers.parameters()))
        clear_recompute_session(key)


def layer() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))


def main() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(layer(), layer(), layer()) for _ in SCHEDULE))
    plain = copy.deepcopy(model)
    for microbatch, batch in enumerate(torch.randn(MICROBATCHES, 32, WIDTH)):
        plain(batch).square().mean().backward()
        activations[0, microbatch] = batch.clone()

    stages = [Stage(rank, layers) for rank, layers in enumerate(model)]
    calls: collections.Counter[str] = collections.Counter()
    action = ""
    for layers in model[:-1]:
        for counted in layers:
            counted.register_forward_pre_hook(lambda *_: calls.update([action]))

    rows = [row.split() for row in SCHEDULE]
    for tick in range(max(map(len, rows))):
        for stage, row in zip(stages, rows, strict=True):
            if tick < len(row) and row[tick] != "..":
                action, microbatch = ACTIONS[row[tick][0]], int(row[tick][1])
                getattr(stage, action)(microbatch)

    pairs = zip(model.parameters(), plain.parameters(), strict=True)
    is_same = all(torch.equal(ours.grad, theirs.grad) for ours, theirs in pairs)
    print(json.dumps({"same_gradients": is_same, "layer_calls": calls}))


if __name__ == "__main__":
    main()
