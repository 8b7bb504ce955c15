"""Small models that count their calls, and ways to compare and measure them."""

import contextlib
import itertools
import weakref

import torch
from support import assert_same, batch, take_gradients
from torch import nn

from ebbtide.activation_memory import (
    CheckpointPolicy,
    SwapManager,
    swap_tensor_wrapper,
    swapped_bytes,
)


class Block(nn.Module):
    """On `batch()` it saves four activations of 1 MiB, one of them its input."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(128, 128)
        self.second = nn.Linear(128, 128)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        hidden = nn.functional.dropout(self.first(x).sin(), 0.25)
        return x + self.second(hidden)


def blocks(wrap=lambda block: block, depth=4):
    torch.manual_seed(0)
    return nn.Sequential(*(wrap(Block()) for _ in range(depth)))


def linked(model):
    for first, second in itertools.pairwise(model):
        SwapManager().set_forward_prefetch_layer(first, second)
    return model


def marking(block, **options):
    """Marks the first layer's output, which `sin` then saves."""
    block.first.register_forward_hook(
        lambda _, __, out: swap_tensor_wrapper(out, **options)
    )
    return block


def swap_products(_ctx, op, *_args, **_kwargs):
    return op is torch.ops.aten.addmm.default and CheckpointPolicy.MUST_SWAP


class Scribble(torch.autograd.Function):
    """Reuses its saved tensor for the gradient, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].cos_().mul_(grad)


def loss_of(model, rows=2048):
    torch.manual_seed(1)
    return model(batch(rows)).square().mean()


def outcome(model, rows=2048):
    """Every bit that one step leaves behind."""
    loss = loss_of(model, rows)
    loss.backward()
    return [loss.detach(), *take_gradients(model), torch.get_rng_state()]


def assert_trains_as_plain(model, rows=2048):
    assert_same(outcome(model, rows), outcome(blocks(depth=len(model)), rows))


def leaf(rows=64):
    return batch(rows).requires_grad_()


def gradient(function, rows=64):
    x = leaf(rows)
    torch.manual_seed(1)
    function(x).sum().backward()
    return [x.grad, torch.get_rng_state()]


@contextlib.contextmanager
def moving():
    """Yields a function that gives the MiB that have been swapped since entry."""
    before = swapped_bytes()
    yield lambda: (swapped_bytes() - before) / 2**20


def lifetime(tensor):
    """Returns a function that says whether the tensor's storage still exists."""
    storage = weakref.ref(tensor.untyped_storage())
    return lambda: storage() is not None


class Spy(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the operators that really run."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))
