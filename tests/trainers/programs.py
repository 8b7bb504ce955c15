"""A model and data for every trainer, and a record of what each step did."""

import torch
from support import moved_bytes
from torch import nn

from ebbtide import OffloadConfig, OffloadSession

WIDTH = 64
BUDGET_MB = 3


def config(**settings):
    return OffloadConfig(BUDGET_MB, device="cpu", **settings)


def rerun_config():
    """On eight rows of fused layers, room for every block's input and one rerun."""
    return OffloadConfig(24, device="cpu", planner="recompute")


class FusedTanh(torch.autograd.Function):
    """No recipe sees into this, so it is rerun with its block or not at all."""

    @staticmethod
    def forward(ctx, x, weight):
        y = (x @ weight).tanh()
        ctx.save_for_backward(x, weight, 1 - y.square())
        return y

    @staticmethod
    def backward(ctx, upstream):
        x, weight, slope = ctx.saved_tensors
        inner = upstream * slope
        return inner @ weight.T, x.flatten(0, 1).T @ inner.flatten(0, 1)


class FusedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / WIDTH**0.5)

    def forward(self, x):
        return FusedTanh.apply(FusedTanh.apply(x, self.weights[0]), self.weights[1])


def plain_layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))


class Network(nn.Module):
    """On two rows of `dataset()`, each activation is a quarter of a MiB."""

    def __init__(self, layer=plain_layer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(layer() for _ in range(8))
        # Each call's `training`, and whether a session was entered.
        self.calls = []
        # Raised once, in the backward pass of the third call.
        self.fault = None

    def forward(self, x, labels):
        self.calls.append((self.training, OffloadSession.get_active() is not None))
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index == 4 and self.fault and len(self.calls) == 3:
                x.register_hook(self.fail)
        return {"loss": (x - labels).square().mean()}

    def fail(self, _):
        raise self.fault


def dataset(rows=8):
    pairs = torch.randn(rows, 2, 512, WIDTH, generator=torch.Generator().manual_seed(1))
    return [{"x": x, "labels": labels} for x, labels in pairs]


def weights(model):
    return list(model.state_dict().values())


def assert_only_training_was_managed(network, session):
    assert network.calls
    assert all(training == managed for training, managed in network.calls)
    assert moved_bytes(session.stats()) > 0
    assert OffloadSession.get_active() is None


def assert_no_file_mentions_ebbtide(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if b"ebbtide._" in path.read_bytes()]
