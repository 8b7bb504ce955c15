"""First calls and forks, which the process of the other tests never sees."""

import contextlib
import multiprocessing

import pytest
import torch
import warm
from support import assert_same, session
from torch import nn

from ebbtide import activation_memory as manual

from .programs import gradient, leaf, linked, moving

TIMEOUT_SECONDS = 120


def run_apart(*call, context=None):
    assert warm.exit_code_of(*call, context=context, timeout=TIMEOUT_SECONDS) == 0


class Rebinds(nn.Module):
    """Backward reads other data than the very first save was made of."""

    def forward(self, x):
        hidden = x + 1
        result = hidden.sin()
        hidden.data = hidden.data / 2
        return result


def in_the_context(x):
    with manual.async_save_on_cpu():
        return Rebinds()(x)


def with_gradients_turned_on_inside(x):
    with torch.no_grad(), manual.async_save_on_cpu(), torch.enable_grad():
        return x.sin()


FIRST_CALLS = {
    "swap": lambda x: manual.swap(Rebinds(), x),
    "context": in_the_context,
    "swap_wrapper": lambda x: manual.swap_wrapper(Rebinds())(x),
    "checkpoint": lambda x: manual.checkpoint(Rebinds(), x, preserve_rng_state=False),
    "mark": lambda x: Rebinds()(manual.swap_tensor_wrapper(x * 1)),
}


def call_first(name):
    assert_same(gradient(FIRST_CALLS[name]), gradient(Rebinds()))


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_the_first_call_in_a_process_keeps_the_bits(name):
    run_apart(call_first, name)


def swap_first_within_a_hook():
    assert_same(gradient(with_gradients_turned_on_inside), gradient(torch.sin))


def test_the_shim_may_be_loaded_from_a_pack_hook():
    run_apart(swap_first_within_a_hook)


def make_the_first_session_under_hooks():
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda it: it):
        session().close()
    assert packed == []


def test_the_programs_hooks_see_nothing_of_the_shims_loading():
    run_apart(make_the_first_session_under_hooks)


def fork_with_swaps_under_way(is_in_session):
    def layers():
        return linked(nn.Sequential(*map(manual.swap_wrapper, [nn.Tanh(), nn.GELU()])))

    def in_the_child():
        graphs.clear()
        # Whatever has been freed is overwritten.
        litter = [bytes([255]) * size for size in range(1, 2000)]
        litter += [torch.ones(size) for size in range(300)]
        with moving() as mib:
            swapped = gradient(lambda x: manual.swap(lambda: model(x * 2).sin().sin()))
        assert_same(swapped, expected)
        assert mib() > 0

    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    model = layers()
    expected = gradient(lambda x: nn.GELU()((x * 2).tanh()).sin().sin())
    with session(64) if is_in_session else contextlib.nullcontext():
        graphs = [leaf() * number for number in range(20)]
        graphs += [manual.swap(torch.sin, it) for it in graphs] + [model(leaf() * 2)]
    run_apart(in_the_child, context=multiprocessing.get_context("fork"))
    graphs[-1].sum().backward()


@pytest.mark.parametrize("is_in_session", [False, True])
def test_a_forked_child_may_drop_its_parents_graphs_and_swap(is_in_session):
    run_apart(fork_with_swaps_under_way, is_in_session)
