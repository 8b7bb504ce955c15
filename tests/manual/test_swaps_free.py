"""Swaps free their memory, whatever a layer does with a tensor after it is saved."""

import functools
import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
import warm
from support import PLAIN, assert_same, run_python, session, status_mib
from torch import nn

from ebbtide import activation_memory as manual

from .programs import linked, moving, outcome


class Overwrites(nn.Linear):
    def __init__(self, mark=lambda product: product):
        super().__init__(128, 128, bias=False)
        self.mark = mark

    def forward(self, x):
        return x + self.mark(super().forward(x.view(4, -1, 128))).tanh_().view_as(x)


class Differentiates(nn.Linear):
    """It moves its input along a slope, as a model of forces does."""

    def __init__(self, create_graph=True):
        super().__init__(128, 128)
        self.create_graph = create_graph

    def forward(self, x):
        hidden = super().forward(x)
        energy = hidden.sin().sin()
        (slope,) = torch.autograd.grad(
            energy.sum(), hidden, retain_graph=True, create_graph=self.create_graph
        )
        return energy + slope


def swap_products(_ctx, op, *_args, **_kwargs):
    return op is torch.ops.aten.mm.default and manual.CheckpointPolicy.MUST_SWAP


def stack(layer, wrap=lambda layer: layer, **options):
    torch.manual_seed(0)
    return nn.Sequential(*(wrap(layer(), **options) for _ in range(24)))


def selective(**options):
    return stack(
        Overwrites, manual.checkpoint_wrapper, policy_fn=swap_products, **options
    )


def swapping(layer, **options):
    return stack(layer, manual.swap_wrapper, **options)


FirstOrder = functools.partial(Differentiates, create_graph=False)
Marks = functools.partial(Overwrites, manual.swap_tensor_wrapper)

# The most that a peak may be, as a share of the plain one. Inputs are half of what
# `Overwrites` saves, and a swap that frees nothing gives a share of 1.
ALL_LEAVE, INPUTS_STAY = 0.4, 0.8

# The layer, its model, and that share.
CASES = {
    "overwritten": (Overwrites, lambda: swapping(Overwrites), ALL_LEAVE),
    "overwritten under a policy": (Overwrites, selective, INPUTS_STAY),
    "overwritten in a batch": (
        Overwrites,
        lambda: selective(group_swap=True),
        INPUTS_STAY,
    ),
    "overwritten after a mark": (Overwrites, lambda: stack(Marks), INPUTS_STAY),
    "first order": (FirstOrder, lambda: swapping(FirstOrder), ALL_LEAVE),
    "second order": (Differentiates, lambda: swapping(Differentiates), ALL_LEAVE),
    "linked": (Differentiates, lambda: linked(swapping(Differentiates)), ALL_LEAVE),
    "batched": (
        Differentiates,
        lambda: swapping(Differentiates, group_swap=True),
        ALL_LEAVE,
    ),
}


@pytest.mark.parametrize("group_swap", [False, True])
def test_only_the_copy_of_an_overwritten_output_moves(group_swap):
    with moving() as mib:
        outcome(selective(group_swap=group_swap), 256)
    assert mib() == 24 / 8


@pytest.mark.parametrize("case", CASES)
def test_the_bits_stay(case):
    layer, build, _ = CASES[case]
    with moving() as mib:
        assert_same(outcome(build(), 256), outcome(stack(layer), 256))
    assert mib() >= 2.5


def peak_mib(build, scope=lambda: PLAIN):
    """Measured in a fork, or a case would reuse the blocks that earlier ones freed."""

    def measure():
        model = build()
        outcome(model, rows=8)
        Path("/proc/self/clear_refs").write_text("5")
        before = status_mib("VmRSS")
        with scope():
            outcome(model, rows=2048)
        peaks.put(status_mib("VmHWM") - before)

    forks = multiprocessing.get_context("fork")
    peaks = forks.SimpleQueue()
    assert warm.exit_code_of(measure, context=forks) == 0
    return peaks.get()


def shares_of_the_plain_peak():
    layers = {layer for layer, *_ in CASES.values()}
    plain = {layer: peak_mib(functools.partial(stack, layer)) for layer in layers}
    for case, (layer, build, most) in CASES.items():
        yield case, peak_mib(build) / plain[layer], most
    in_a_session = peak_mib(lambda: swapping(Differentiates), lambda: session(4096))
    yield "in a session", in_a_session / plain[Differentiates], ALL_LEAVE


def test_ram_really_falls():
    script = """
        import json, torch, torch._dynamo
        from manual.test_swaps_free import shares_of_the_plain_peak

        torch.set_num_threads(1)
        print(json.dumps(list(shares_of_the_plain_peak())))
    """
    returning = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    shares = json.loads(run_python(script, env=returning).stdout)
    assert [(case, share) for case, share, most in shares if not 0 < share < most] == []
