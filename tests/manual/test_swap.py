import functools
import json
import os
from unittest import mock

import pytest
import torch
from support import MIB, assert_same, run_python, take_gradients
from torch import nn

from ebbtide import OffloadWarning
from ebbtide.activation_memory import (
    AsyncSaveOnCpu,
    CheckpointPolicy,
    PinnedMemoryPool,
    _batching,
    async_save_on_cpu,
    base_check_fn,
    checkpoint,
    checkpoint_wrapper,
    swap,
)

from .programs import (
    Scribble,
    assert_trains_as_plain,
    blocks,
    gradient,
    leaf,
    linked,
    loss_of,
    marking,
    moving,
    outcome,
    swap_products,
)

either_batching = pytest.mark.parametrize("group_swap", [False, True])


def sines(x, count=6):
    """It saves `count` new activations."""
    return functools.reduce(lambda hidden, _: hidden.sin(), range(count), x * 2)


@either_batching
def test_every_save_leaves_once_and_the_bits_stay(group_swap):
    with moving() as mib:
        run = gradient(lambda x: swap(sines, x, count=40, group_swap=group_swap), 2048)
    assert_same(run, gradient(lambda x: sines(x, 40), 2048))
    assert mib() == 40


@either_batching
def test_a_save_that_is_dropped_in_the_region_does_not_move(group_swap):
    def with_a_discarded_branch(x):
        hidden = x * 2
        for _ in range(4):
            side = x * 3
            side.sin()
            hidden = hidden.sin()
        return hidden

    with moving() as mib:
        run = gradient(
            lambda x: swap(with_a_discarded_branch, x, group_swap=group_swap), 2048
        )
    assert_same(run, gradient(with_a_discarded_branch, 2048))
    assert mib() == 4


def test_batches_leave_on_time_between_saves_that_are_dropped(monkeypatch):
    monkeypatch.setattr(_batching, "_BATCH_BYTES", 4 * MIB)
    with moving() as mib, async_save_on_cpu(group_swap=True):
        hidden = leaf(2048)
        for _ in range(40):
            # The next large storage gets the key of this small one.
            hidden.mean().sqrt().item()
            hidden = hidden.sin()
        assert mib() >= 28


def test_the_context_can_be_entered_again():
    model, context = blocks(), async_save_on_cpu()
    assert isinstance(context, AsyncSaveOnCpu)
    expected = outcome(model)[1:-1]
    for _ in range(2):
        with moving() as mib, context:
            loss = loss_of(model)
        loss.backward()
        assert_same(take_gradients(model), expected)
        assert mib() == 17


def test_the_policy_chooses_among_eligible_tensors():
    answers = [CheckpointPolicy.MUST_SWAP, CheckpointPolicy.MUST_SAVE] * 3
    weight = nn.Parameter(torch.eye(128))
    with moving() as mib:
        run = gradient(
            lambda x: swap(
                lambda: sines(x.detach() @ weight.t()) + x,
                policy_fn=lambda t: answers.pop() if t.grad_fn else CheckpointPolicy(0),
            ),
            2048,
        )
    assert (answers, mib()) == ([], 3)
    assert run[0].eq(1).all()


@pytest.mark.parametrize("answer", [CheckpointPolicy.PREFER_SAVE, True, None])
def test_any_other_answer_raises(answer):
    with pytest.raises(RuntimeError, match="invalid"):
        swap(sines, leaf(), policy_fn=lambda _: answer)


def test_parameters_their_views_and_empty_storages_are_not_eligible():
    weight = nn.Parameter(torch.ones(4, 4))
    tensors = weight, weight.t()[1:], torch.empty(0), weight * 2
    assert [base_check_fn(tensor) for tensor in tensors] == [False] * 3 + [True]


@either_batching
def test_views_and_odd_tensors_come_back_as_they_were(group_swap):
    def function(x):
        base, pairs = x * 2, torch.view_as_complex((x * 3).view(-1, 2))
        sparse = torch.sparse.mm(torch.eye(512).to_sparse(), x)
        parts = base.t().sin(), base[3:, ::2].cos(), base.exp(), (x + 1).t().sin()
        odd = (pairs.conj() * pairs).real, x.double().sin(), x[x > 0].sin(), sparse
        return sum(part.sum() for part in (*parts, *odd))

    with moving() as mib:
        run = gradient(lambda x: swap(function, x, group_swap=group_swap), 512)
    assert_same(run, gradient(function, 512))
    assert mib() >= 1.5


def test_what_the_program_holds_stays_readable():
    kept = []

    def function(x):
        kept.append((x * 2)[1:])
        return sines(kept[0].sin())

    with moving() as mib:
        swap(function, leaf(2049))
    assert_same(kept, [leaf(2049)[1:] * 2])
    assert mib() == 6


@either_batching
def test_retained_graphs_and_second_derivatives_work(group_swap):
    def curvature(call):
        x = leaf(2048)
        (slope,) = torch.autograd.grad(call(sines, x).sum(), x, create_graph=True)
        slope.sum().backward()
        return [slope, x.grad]

    with moving() as mib:
        swapped = curvature(functools.partial(swap, group_swap=group_swap))
    assert_same(swapped, curvature(lambda function, x: function(x)))
    assert mib() == 6


@either_batching
def test_a_write_in_backward_spoils_that_tensor_and_no_other(group_swap):
    def function(x):
        return Scribble.apply(Scribble.apply(x * 2))

    x = leaf(2048)
    loss = swap(function, x, group_swap=group_swap).sum()
    loss.backward(retain_graph=True)
    assert_same([x.grad], gradient(function, 2048)[:1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@either_batching
@pytest.mark.parametrize("answer", ["MUST_SWAP", "MUST_SAVE"])
def test_a_change_in_place_still_raises(answer, group_swap):
    def function(x):
        return sines(x.exp().add_(1))

    result = swap(
        function,
        leaf(),
        policy_fn=lambda _: CheckpointPolicy[answer],
        group_swap=group_swap,
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_resized_storage_raises():
    hidden = leaf() * 2
    result = swap(torch.sin, hidden)
    hidden.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized"):
        result.sum().backward()


def transfers(shapes):
    """The size of each batch of several storages, in MiB."""
    x = leaf(1)

    def function():
        return [x[0, 0].to(dtype).expand(size).clone().sin() for size, dtype in shapes]

    def measuring(batch, views):
        sizes.append(sum(storage.bytes for storage in batch) / MIB)
        return gather(batch, views)

    sizes, gather = [], _batching._gather
    with mock.patch.object(_batching, "_gather", measuring):
        swap(function, group_swap=True)
    return sizes


def test_batches_are_by_dtype_and_stop_at_32_mib():
    floats, doubles = (MIB // 4, torch.float32), (MIB // 8, torch.float64)
    assert transfers([floats, doubles] * 2 + [floats]) == [3, 2]
    twelve, large = (3 * MIB, torch.float32), (8 * MIB, torch.float32)
    assert transfers([twelve] * 3 + [large]) == [24]


def test_swapped_inputs_leave_and_the_layers_rerun():
    model = blocks(functools.partial(checkpoint_wrapper, swap_inputs=True))
    with moving() as mib:
        assert_trains_as_plain(model)
    # The first input is the caller's, and nothing looks at the last one again.
    assert mib() == 2
    assert [block.calls for block in model] == [2] * 4


def test_a_swap_inside_a_checkpoint_moves_nothing_in_the_rerun():
    def function(x):
        return swap(sines, x).cos()

    with moving() as mib:
        run = gradient(lambda x: checkpoint(function, x), 2048)
    assert_same(run, gradient(lambda x: sines(x).cos(), 2048))
    assert mib() == 6


def test_a_pool_counts_swaps_and_shares_its_cap_with_its_own_blocks():
    pool = PinnedMemoryPool(8 * MIB)
    with moving() as mib:
        gradient(lambda x: swap(sines, x, cpu_pool=pool), 2048)
    assert (mib(), pool.total_allocated) == (6, 8 * MIB)
    assert len(pool.acquire(8 * MIB)) == pool.total_allocated
    with pytest.warns(OffloadWarning, match="is full; give a cpu_pool"):
        swap(sines, leaf(2048), cpu_pool=pool)
    with pytest.raises(TypeError, match="cpu_pool"):
        swap(sines, leaf(), cpu_pool=8)


@pytest.mark.parametrize(
    "wrap",
    [
        functools.partial(checkpoint_wrapper, swap_inputs=True),
        functools.partial(checkpoint_wrapper, policy_fn=swap_products),
        marking,
    ],
)
def test_every_other_way_to_swap_takes_its_space_from_the_pool(wrap):
    pool = PinnedMemoryPool(8 * MIB)
    model = linked(blocks(functools.partial(wrap, cpu_pool=pool)))
    with moving() as mib:
        assert_trains_as_plain(model)
    assert 0 < mib() * MIB <= pool.total_allocated


def test_what_a_full_pool_cannot_take_stays_with_one_warning():
    pool = PinnedMemoryPool(2 * MIB)
    with (
        moving() as mib,
        pytest.warns(OffloadWarning, match="max_host_bytes") as caught,
    ):
        runs = [
            gradient(lambda x: swap(sines, x, cpu_pool=pool), 2048) for _ in range(2)
        ]
    assert_same(runs, [gradient(sines, 2048)] * 2)
    assert (mib(), len(caught)) == (4, 1)


def test_ram_really_falls_and_files_go_with_the_model():
    script = """
        import contextlib, functools, gc, json, os, pathlib
        import torch
        from support import session, status_mib
        from manual.programs import blocks, linked, marking, outcome
        from ebbtide.activation_memory import *

        def peak(model, scope=contextlib.nullcontext()):
            outcome(model, rows=8)
            pathlib.Path("/proc/self/clear_refs").write_text("5")
            before = status_mib("VmRSS")
            with scope:
                outcome(model, rows=4096)
            return status_mib("VmHWM") - before

        torch.set_num_threads(1)
        deep = functools.partial(blocks, depth=24)
        peaks = {"plain": peak(deep()), "checkpoint": peak(deep(checkpoint_wrapper))}
        files = len(os.listdir("/proc/self/fd"))
        for name, measure in {
            "unlinked": lambda: peak(deep(swap_wrapper)),
            "linked": lambda: peak(linked(deep(swap_wrapper))),
            "batched": lambda: peak(
                linked(deep(functools.partial(swap_wrapper, group_swap=True)))
            ),
            "inputs": lambda: peak(
                linked(deep(functools.partial(checkpoint_wrapper, swap_inputs=True)))
            ),
            "marked": lambda: peak(linked(deep(marking))),
            "session": lambda: peak(linked(deep(swap_wrapper)), session(1024)),
        }.items():
            peaks[name] = measure()
            gc.collect()
        print(json.dumps([peaks, len(os.listdir("/proc/self/fd")) - files]))
    """
    returning = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    peaks, new_files = json.loads(run_python(script, env=returning).stdout)
    plain = peaks.pop("plain")
    assert plain > 190
    assert peaks.pop("marked") < plain - 30
    assert peaks["inputs"] < peaks["checkpoint"] - 20
    assert max(peaks.values()) < 0.4 * plain, peaks
    assert new_files == 0
