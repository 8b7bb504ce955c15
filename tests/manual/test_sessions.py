"""Manual regions inside an `OffloadSession`, whose plans offload and rerun the rest."""

import functools

import pytest
from support import MIB, PLAIN, assert_same, batch, session
from torch import nn
from twins import Twin, Twins

from ebbtide.activation_memory import (
    PinnedMemoryPool,
    checkpoint_exclude_wrapper,
    checkpoint_wrapper,
    clear_recompute_session,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
    swap_wrapper,
)

from .programs import (
    Block,
    blocks,
    linked,
    loss_of,
    marking,
    moving,
    outcome,
    swap_products,
)


def excluding(block):
    block.first = checkpoint_exclude_wrapper(block.first)
    return checkpoint_wrapper(block)


SWAPS = {
    "swapped": swap_wrapper,
    "batched": functools.partial(swap_wrapper, group_swap=True),
    "pooled": functools.partial(swap_wrapper, cpu_pool=PinnedMemoryPool(64 * MIB)),
    "marked": marking,
    "inputs": functools.partial(checkpoint_wrapper, swap_inputs=True),
    "selective": functools.partial(checkpoint_wrapper, policy_fn=swap_products),
}
STYLES = SWAPS | {"checkpointed": checkpoint_wrapper, "excluded": excluding}


@pytest.mark.parametrize("link", [linked, lambda it: it], ids=["linked", "unlinked"])
@pytest.mark.parametrize("style", SWAPS)
def test_swapped_tensors_leave_although_the_step_fits(style, link):
    model, expected = link(blocks(SWAPS[style])), outcome(blocks())
    roomy = session(1024)
    for _ in range(3):
        with moving() as mib, roomy:
            run = outcome(model)
        assert_same(run, expected)
        assert roomy.stats().offloaded_bytes == mib() * MIB >= 2 * MIB
    assert roomy.stats().replayed


@pytest.mark.parametrize("style", ["swapped", "pooled"])
def test_a_budget_holds_that_is_below_what_the_links_keep(style):
    model, tight = linked(blocks(SWAPS[style], depth=8)), session(14, strict=True)
    expected = outcome(blocks(depth=8))
    for _ in range(3):
        with tight:
            run = outcome(model)
        assert_same(run, expected)
        assert tight.stats().peak_resident_bytes <= 14 * MIB
    assert tight.stats().replayed


def test_the_planner_has_nothing_to_do_where_manual_swaps_are_enough():
    """Without them, its twelve blocks would save 48 MiB."""
    model = linked(blocks(swap_wrapper, depth=9)) + blocks(depth=3)
    managed = session(40, planner="recompute")
    for _ in range(3):
        with moving() as mib, managed:
            outcome(model)
    stats = managed.stats()
    assert stats.unmanaged_peak_bytes < 40 * MIB
    assert (stats.recomputed_bytes, stats.offloaded_bytes) == (0, mib() * MIB)
    assert stats.replayed


class Mixed(nn.Module):
    """Every third block is manual, between stretches that a plan may rerun."""

    budget_mb = 24

    def __init__(self, styles=()):
        super().__init__()
        self.layers = nn.Sequential(*(Block() for _ in range(12)))
        for index, style in zip(range(1, 12, 3), styles, strict=False):
            self.layers[index] = STYLES[style](self.layers[index])

    def step(self, scope):
        with scope:
            loss = self.layers(batch()).square().mean()
            loss.backward()
        return loss


def twins(program, styles, planner):
    """The plain twin has no wrappers either."""
    pair = Twins(program, planner)
    pair.managed = Twin(functools.partial(program, styles), pair.session)
    return pair


@pytest.mark.parametrize("planner", ["recompute", None])
@pytest.mark.parametrize("styles", [list(STYLES)[:4], list(STYLES)[4:]], ids="-".join)
def test_a_plan_holds_the_budget_around_manual_regions(styles, planner):
    pair = twins(Mixed, styles, planner)
    with moving() as mib:
        steps = [pair.step() for _ in range(4)]
    assert [stats.replayed for stats in steps] == [False, True, True, True]
    assert steps[-1].unmanaged_peak_bytes > Mixed.budget_mb * MIB
    assert steps[-1].recomputed_bytes > 0 or planner is None
    assert mib() >= 4 * 2


def test_no_plan_reruns_an_op_on_what_the_user_swaps():
    pair = twins(Mixed, ["swapped"] * 4, "recompute")
    pair.step()
    assert pair.rerunnable("aten::addmm") == {True, False}


class Scheduled(Mixed):
    """It reruns early, and shares that between two backward passes."""

    budget_mb = 40

    def step(self, scope):
        weights = list(self.parameters())
        with scope:
            with recompute_handle_collector_ctx() as handles:
                loss = self.layers(batch()).square().mean()
            for handle in handles[-2:]:
                recompute_handle(handle, "step")
            with recompute_session_ctx("step", retain_on_unpack=True):
                loss.backward(inputs=weights[::2], retain_graph=True)
            with recompute_session_ctx("step"):
                loss.backward(inputs=weights[1::2])
            clear_recompute_session("step")
        return loss


def test_scheduled_reruns_meet_a_plans_reruns():
    pair = twins(Scheduled, ["inputs"] * 4, "recompute")
    assert [pair.step() for _ in range(3)][-1].recomputed_bytes > 0
    assert [layer.calls for layer in pair.managed.program.layers] == [3, 6, 3] * 4


@pytest.mark.parametrize("is_forward_inside", [True, False])
def test_a_graph_may_cross_the_sessions_edge(is_forward_inside):
    model, managed = linked(blocks(swap_wrapper)), session(12)
    scopes = (managed, PLAIN) if is_forward_inside else (PLAIN, managed)
    with moving() as mib, scopes[0]:
        loss = loss_of(model)
    with scopes[1]:
        loss.backward()
    gradients = [weight.grad for weight in model.parameters()]
    assert_same(gradients, outcome(blocks())[1:-1])
    assert mib() > 0
