"""Programs that use more than one stream, and are right without a session."""

import functools

import torch
from programs import ROWS, STEPS, WIDTH, Program, backpropagate, loss_of, residual
from torch import nn


@functools.cache
def side_streams() -> list[torch.Stream]:
    return [torch.cuda.Stream("cuda:0") for _ in range(2)]


def side(index: int = 0) -> torch.Stream:
    return side_streams()[index]


def fork(*streams: torch.Stream) -> None:
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())


def join(*streams: torch.Stream) -> None:
    for stream in streams:
        torch.cuda.current_stream().wait_stream(stream)


def two_towers() -> nn.Module:
    return nn.ModuleList([residual(4), residual(4)])


def on_a_side_stream(model):
    fork(side())
    with side():
        backpropagate(model)
    join(side())


def side_by_side(towers):
    """One backward pass over two streams."""
    fork(side())
    with side():
        first = loss_of(towers[0])
    second = loss_of(towers[1])
    join(side())
    (first + second).backward()


def one_after_the_other(towers):
    """The second tower takes the first one's host blocks, and never waits for it."""
    fork(side(0), side(1))
    for index, tower in enumerate(towers):
        with side(index):
            backpropagate(tower)
    join(side(1), side(0))


def handed_over(towers):
    """An activation is made on one stream, and read and saved on another."""
    fork(side())
    with side():
        hidden = towers[0](torch.randn(ROWS, WIDTH, device="cuda")).tanh()
    join(side())
    hidden.record_stream(torch.cuda.current_stream())
    loss = towers[1](hidden).square().mean()
    del hidden
    loss.backward()


def refilled_on_the_side(model):
    """A loader overwrites the batch, which backward does not need but reruns do.

    Only the last step does so, or the plan would not rerun from the batch.
    """
    with torch.no_grad():  # So that the batch has no recipe of its own.
        batch = torch.randn(ROWS, WIDTH, device="cuda")
    loss = sum(block(batch + i).square().mean() for i, block in enumerate(model))
    model.steps_taken = getattr(model, "steps_taken", 0) + 1
    if model.steps_taken == STEPS:
        fork(side())
        with side():
            batch.zero_()
    loss.backward()
    join(side())


PROGRAMS = {
    "on a side stream": Program(step=on_a_side_stream),
    "side by side": Program(two_towers, side_by_side),
    "one after the other": Program(two_towers, one_after_the_other),
    "handed over": Program(two_towers, handed_over),
    "refilled on the side": Program(step=refilled_on_the_side),
}
