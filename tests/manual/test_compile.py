import pytest
import torch
from support import assert_same
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils import checkpoint as torch_checkpoint

from ebbtide.activation_memory import (
    CheckpointPolicy,
    PinnedMemoryPool,
    async_save_on_cpu,
    checkpoint,
    checkpoint_exclude_wrapper,
    checkpoint_wrapper,
    create_native_selective_checkpoint_contexts,
    is_compiling,
    noop_context_fn,
    recompute_handle_collector_ctx,
    swap,
    swap_tensor_wrapper,
    swap_wrapper,
)

from .programs import gradient, leaf, moving

WEIGHT = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) / 16
MM = torch.ops.aten.mm.default


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def layer(x, debug=1):
    return (x @ WEIGHT * debug).sin()


def save_mm(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is MM else CheckpointPolicy.MUST_RECOMPUTE


def products_in_backward(function):
    counts = []

    def count(graph, _inputs):
        counts.append(sum(node.target is MM for node in graph.graph.nodes))
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=count, partition_fn=min_cut_rematerialization_partition
    )
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    assert_same(gradient(compiled), gradient(layer))
    return counts[1]


def test_is_compiling_mirrors_torch():
    function = torch.compile(lambda x: x + is_compiling(), backend="eager")
    assert (function(torch.zeros(())).item(), is_compiling()) == (1, False)


def test_a_captured_checkpoint_recomputes_unless_the_policy_saves():
    assert products_in_backward(lambda x: checkpoint(layer, x, early_stop=False)) == 2
    assert products_in_backward(lambda x: checkpoint(layer, x, policy_fn=save_mm)) == 1


def test_wrappers_are_captured_and_an_exclusion_is_transparent():
    wrapper = checkpoint_wrapper(checkpoint_exclude_wrapper(layer))
    assert products_in_backward(lambda x: wrapper(x, debug=1)) == 2


def test_a_captured_checkpoint_gives_no_handle():
    with recompute_handle_collector_ctx() as handles:
        assert products_in_backward(checkpoint_wrapper(layer)) == 2
    assert handles == []


def test_one_error_names_every_eager_only_keyword():
    pool, context_fn = PinnedMemoryPool(1), noop_context_fn()

    def function(x):
        return checkpoint(
            layer,
            x,
            swap_inputs=True,
            group_swap=True,
            cpu_pool=pool,
            context_fn=context_fn,
            use_reentrant=True,
        )

    names = "swap_inputs, group_swap, cpu_pool, context_fn, use_reentrant=True"
    with pytest.raises(ValueError, match=names):
        torch.compile(function, backend="eager")(leaf())
    torch.compiler.reset()
    with pytest.raises(Exception, match=names):
        torch.compile(function, backend="eager", fullgraph=True)(leaf())


def never(x):
    raise AssertionError("the region ran")


WRAPPER = swap_wrapper(never)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("swap", lambda x: swap(never, x)),
        ("async_save_on_cpu", lambda x: (async_save_on_cpu(), never(x))),
        ("swap_tensor_wrapper", lambda x: never(swap_tensor_wrapper(x))),
        ("swap_wrapper", lambda x: WRAPPER(x)),
    ],
)
def test_swapping_is_refused_before_any_work(name, function):
    with pytest.raises(ValueError, match=f"{name} cannot be used under torch.compile"):
        torch.compile(lambda x: function(x.sin()), backend="eager")(leaf())


@pytest.mark.parametrize("wrap", [swap_wrapper, checkpoint_wrapper])
def test_a_compiled_function_can_be_wrapped_even_with_a_graph_break(wrap):
    @torch.compiler.disable(recursive=False)
    def eager_layer(x):
        return (x @ WEIGHT).sin()

    def function(x):
        return layer(eager_layer(layer(x)))

    wrapped = wrap(torch.compile(function, backend="aot_eager"))
    with moving() as mib:
        assert_same(gradient(wrapped, 2048), gradient(function, 2048))
    assert (mib() >= 3) == (wrap is swap_wrapper)


@pytest.mark.parametrize("enum", [CheckpointPolicy, torch_checkpoint.CheckpointPolicy])
@pytest.mark.parametrize("name", list(CheckpointPolicy.__members__)[:4])
def test_native_contexts_map_members_by_name(enum, name):
    forward, _ = create_native_selective_checkpoint_contexts(lambda *_: enum[name])
    assert forward.policy_fn(None, MM) is torch_checkpoint.CheckpointPolicy[name]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (CheckpointPolicy.MUST_SWAP, ValueError),
        (torch_checkpoint.CheckpointPolicy.MUST_CPU_OFFLOAD, ValueError),
        (True, TypeError),
        (None, TypeError),
    ],
)
def test_native_contexts_refuse_other_answers(answer, error):
    forward, _ = create_native_selective_checkpoint_contexts(lambda *_, **__: answer)
    with pytest.raises(error, match="policy_fn returned"), forward:
        torch.ones(1)


def test_native_contexts_need_a_function():
    with pytest.raises(TypeError, match="give a function"):
        create_native_selective_checkpoint_contexts([MM])
