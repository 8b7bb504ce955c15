import copy
import pickle
import warnings

import pytest
import torch
from support import assert_same
from torch import nn

from ebbtide.activation_memory import (
    PinnedMemoryPool,
    checkpoint_exclude_wrapper,
    checkpoint_wrapper,
    ckpt_wrapper,
    get_class_activation_wrapper,
    swap_wrapper,
)

from .programs import (
    Block,
    assert_trains_as_plain,
    blocks,
    gradient,
    linked,
    moving,
    outcome,
)

each_wrapper = pytest.mark.parametrize(
    "wrap", [checkpoint_wrapper, checkpoint_exclude_wrapper, swap_wrapper]
)


def network(wrap=lambda module: module):
    inner = nn.Sequential(
        checkpoint_exclude_wrapper(nn.Linear(4, 4)), nn.BatchNorm1d(4)
    )
    return nn.Sequential(wrap(inner), wrap(nn.Linear(4, 4)))


def bare_network():
    return nn.Sequential(
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 4)
    )


@each_wrapper
def test_names_are_unchanged(wrap):
    for wrapped, bare in (network(wrap), bare_network()), (wrap(Block()), Block()):
        assert list(wrapped.state_dict()) == list(bare.state_dict())
        for listing in (nn.Module.named_parameters, nn.Module.named_buffers):
            assert list(dict(listing(wrapped))) == list(dict(listing(bare)))
        for name, weight in wrapped.named_parameters():
            assert wrapped.get_parameter(name) is weight


@each_wrapper
def test_state_loads_in_both_directions(wrap):
    for source, target in (
        (network(wrap), bare_network()),
        (bare_network(), network(wrap)),
    ):
        source(torch.randn(8, 4))
        target.load_state_dict(source.state_dict())
        assert_same(target.state_dict(), source.state_dict())
    state = bare_network().state_dict()
    state["0.0.extra"] = state.pop("0.0.bias")
    complaints = network(wrap).load_state_dict(state, strict=False)
    assert complaints == (["0.0.bias"], ["0.0.extra"])


@each_wrapper
def test_attributes_and_indexing_reach_the_module(wrap):
    module = nn.Sequential(Block())
    wrapper = wrap(module)
    assert isinstance(wrapper, get_class_activation_wrapper())
    assert wrapper[0] is module[0]
    assert not wrapper.eval()[0].training
    with pytest.raises(AttributeError, match="missing"):
        _ = wrapper.missing
    block = Block()
    wrap(block).first = replacement = nn.Identity()
    assert block.first is replacement


@each_wrapper
def test_a_function_can_be_wrapped(wrap):
    assert_same(gradient(wrap(torch.sin)), gradient(torch.sin))


def test_a_modules_keywords_are_not_taken_for_checkpoints():
    wrapper = ckpt_wrapper(lambda x, debug, by: x.sin() * debug * by, by=2)
    run = gradient(lambda x: wrapper(x, debug=3))
    assert_same(run, gradient(lambda x: x.sin() * 3 * 2))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_used_model_can_be_copied(clone):
    pool = PinnedMemoryPool(2**26)
    model = linked(blocks(lambda block: swap_wrapper(block, cpu_pool=pool)))
    outcome(model)
    with moving() as mib:
        assert_trains_as_plain(clone(model))
    assert mib() == 11


def test_the_base_is_abstract():
    with pytest.raises(TypeError, match="abstract"):
        get_class_activation_wrapper()(Block())


@pytest.mark.parametrize(
    "overlap",
    [
        lambda block: (checkpoint_wrapper(block), swap_wrapper(block)),
        lambda block: swap_wrapper(checkpoint_wrapper(block)),
        lambda block: (checkpoint_wrapper(block), checkpoint_wrapper(block.first)),
        lambda block: (swap_wrapper(block.first), checkpoint_wrapper(block)),
    ],
)
def test_overlapping_wraps_warn(overlap):
    with pytest.warns(UserWarning, match="overlaps") as caught:
        overlap(Block())
    assert [warning.filename for warning in caught] == [__file__]


def test_functions_methods_and_shared_parameterless_children_do_not_warn():
    class Untracked(get_class_activation_wrapper()):
        def forward(self, x):
            return self._wrapped_module(x)

    block, shared = Block(), nn.GELU()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            checkpoint_wrapper(torch.sin)
            checkpoint_wrapper(block.forward)
            checkpoint_wrapper(nn.Sequential(nn.Linear(2, 2), shared))
            Untracked(block, track_overlaps=False)
    assert caught == []
