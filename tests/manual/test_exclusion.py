import functools
import warnings

import pytest
import torch
from support import assert_same
from torch import nn
from torch.utils import checkpoint as torch_checkpoint

from ebbtide.activation_memory import (
    checkpoint,
    checkpoint_exclude_wrapper,
    checkpoint_wrapper,
    is_recomputing,
)

from .programs import Block, assert_trains_as_plain, blocks, gradient, leaf, lifetime


def around(middle):
    def function(x):
        hidden = middle(torch.dropout(x.sin(), 0.5, True).view(2, -1, 128))
        return torch.dropout(hidden, 0.5, True).sin()

    return function


@pytest.mark.parametrize(
    "run",
    [
        checkpoint,
        functools.partial(checkpoint, early_stop=False),
        functools.partial(
            checkpoint,
            policy_fn=lambda _, op, *a, **k: op is torch.ops.aten.sin.default,
        ),
    ],
)
def test_an_excluded_region_runs_once_and_random_state_moves_past_it(run):
    block = Block()
    expected = gradient(around(block))
    excluded = around(checkpoint_exclude_wrapper(block))
    assert_same(gradient(lambda x: run(excluded, x)), expected)
    assert block.calls == 2


def test_it_runs_once_under_nested_checkpoints_and_repeated_backward():
    block = Block()

    def twice(middle, call):
        x = leaf()
        torch.manual_seed(1)
        loss = call(lambda x: call(around(middle), x * 2).sin(), x).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return [x.grad]

    expected = twice(block, lambda function, x: function(x))
    assert_same(twice(checkpoint_exclude_wrapper(block), checkpoint), expected)
    assert block.calls == 2


def test_inside_pytorchs_checkpoint_it_is_transparent():
    block = Block()
    excluded = around(checkpoint_exclude_wrapper(block))

    def outer(x):
        return torch_checkpoint.checkpoint(excluded, x, use_reentrant=False)

    assert_same(gradient(lambda x: checkpoint(outer, x)), gradient(around(block)))


def test_wrapped_layers_keep_their_gradients_and_give_no_warning():
    def wrap(block):
        block.first = checkpoint_exclude_wrapper(block.first)
        return checkpoint_wrapper(block)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = blocks(wrap)
        checkpoint_exclude_wrapper(model[0].second)
    assert_trains_as_plain(model)


@pytest.mark.parametrize("save_output", [True, False])
def test_it_keeps_its_saves_but_not_its_input(save_output):
    alive = {}

    def first(x):
        hidden = x.sin()
        output = hidden.sin()
        alive.update(input=lifetime(x), own=lifetime(hidden), output=lifetime(output))
        return output

    def function(x):
        hidden = checkpoint_exclude_wrapper(first, save_output=save_output)(x * 2)
        return checkpoint_exclude_wrapper(lambda x: x + 1)(hidden).sin()

    x = leaf()
    result = checkpoint(function, x)
    states = {name: is_alive() for name, is_alive in alive.items()}
    assert states == {"input": False, "own": True, "output": save_output}
    result.sum().backward()
    assert not any(is_alive() for is_alive in alive.values())
    assert_same([x.grad], gradient(function)[:1])


def test_a_region_keeps_the_input_that_will_be_a_placeholder():
    first = checkpoint_exclude_wrapper(torch.sin, save_output=False)
    function = around(lambda x: checkpoint_exclude_wrapper(torch.cos)(first(x)))
    assert_same(gradient(lambda x: checkpoint(function, x)), gradient(function))


def test_calls_are_replayed_in_order_with_their_structure():
    region = checkpoint_exclude_wrapper(
        lambda x, by: {"values": [x.sin() * by], "by": by}
    )

    def function(x):
        first, second = region(x.t(), by=2), region(x=x[1:], by=3)
        return first["values"][0].sin().sum() * second["values"][0].sin() * second["by"]

    assert_same(gradient(lambda x: checkpoint(function, x)), gradient(function))


def test_a_write_to_the_input_is_repeated():
    region = checkpoint_exclude_wrapper(nn.ReLU(inplace=True))

    def function(x):
        hidden = x * 2
        region(hidden)
        return hidden.cos().sin() + hidden.exp()

    assert_same(gradient(lambda x: checkpoint(function, x)), gradient(function))


@pytest.mark.parametrize(
    ("middle", "complaint"),
    [
        (checkpoint_exclude_wrapper(torch.sin, save_output=False), "save_output=False"),
        (lambda x: checkpoint_exclude_wrapper(torch.sin)(x).mul_(2), "inplace"),
        (checkpoint_exclude_wrapper(checkpoint_exclude_wrapper(torch.sin)), "nest"),
        (
            lambda x: (
                checkpoint_exclude_wrapper(torch.neg)(x) if is_recomputing() else x
            ),
            "no cached call",
        ),
    ],
)
def test_misuse_raises(middle, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        checkpoint(around(middle), leaf()).sum().backward()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="callable"):
        checkpoint_exclude_wrapper(3)
    with pytest.raises(ValueError, match="save_output"):
        checkpoint_exclude_wrapper(torch.sin, save_output=1)
