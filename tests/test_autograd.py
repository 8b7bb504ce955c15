"""Corners in which hooks on saved tensors could differ from plain autograd."""

import weakref

import pytest
import torch
from support import MIB, PLAIN, assert_same, batch, mlp, session, take_gradients


def compare(program, model, budget_mb=8):
    """Run `program` plainly, then in warmup and in replay. Give the last figures."""

    def results(scope):
        with scope:
            extra = program() or []
        return [*take_gradients(model), *extra]

    expected, managed = results(PLAIN), session(budget_mb)
    for _ in range(3):
        assert_same(results(managed), expected)
        assert managed.stats().offloaded_bytes > 0
    assert managed.stats().replayed
    return managed.stats()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_a_python_functions_saves_are_offloaded():
    model = mlp(1)

    def program():
        x = model(batch()).tanh()
        for _ in range(20):
            x = Square.apply(x) / 2 + 0.25
        x.sum().backward()

    assert compare(program, model).peak_resident_bytes <= 8 * MIB


def test_a_python_functions_overwritten_save_still_raises():
    with session(), pytest.raises(RuntimeError, match="modified by an inplace"):
        x = mlp(1)(batch())
        y = Square.apply(x)
        x.add_(1)
        y.sum().backward()


def test_a_write_during_one_backward_is_seen_by_the_next():
    class Scribble(Square):
        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            x.data.add_(1)
            return grad * x

    model = mlp()

    def program():
        loss = model[6:](Scribble.apply(model[:6](batch()))).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    assert compare(program, model).floor_bytes <= 8 * MIB


def test_a_saved_leaf_that_is_rebound_is_read_as_autograd_would():
    model = mlp()

    def program():
        scale = batch()
        loss = model[1:](model[0](batch()) * scale).sum()
        scale.data = scale + 1
        loss.backward()

    compare(program, model)


def test_looking_at_a_storage_does_not_pin_it_but_keeping_it_does():
    model, kept = mlp(), []
    for block in model:
        block.register_forward_hook(lambda *args: args[2].untyped_storage() and None)
    model[0].register_forward_hook(lambda *args: kept.append(args[2].untyped_storage()))

    def program():
        loss = model(batch()).sum()
        first_output = torch.empty(0).set_(kept.pop()).sum()
        loss.backward()
        return [first_output]

    assert compare(program, model).peak_resident_bytes <= 8 * MIB


def test_a_gradient_penalty_saves_during_backward():
    model = mlp(6)

    def program():
        x = batch().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    compare(program, model, budget_mb=16)


def test_anomaly_mode_still_shows_the_forward_call():
    model = mlp(1)
    with (
        pytest.warns(UserWarning, match="Traceback of forward call"),
        pytest.raises(RuntimeError, match="returned nan"),
        torch.autograd.set_detect_anomaly(True),
        session(),
    ):
        (model(batch()) - 100).sqrt().sum().backward()


def test_the_profiler_sees_ops_and_memory():
    model = mlp()

    def program():
        with torch.profiler.profile(profile_memory=True) as profile:
            model(batch()).sum().backward()
        (gelu,) = (row for row in profile.key_averages() if row.key == "aten::gelu")
        return [torch.tensor(gelu.count), torch.tensor(gelu.cpu_memory_usage > 0)]

    compare(program, model)


def rounded(tensor):
    return tensor.detach().half().float()


def first_row_repeated(tensor):
    return tensor.detach()[:1].expand_as(tensor)


@pytest.mark.parametrize("rows", [4, 2048])
@pytest.mark.parametrize("rebind", [rounded, first_row_repeated])
def test_a_saved_input_that_is_rebound_is_read_as_autograd_would(rows, rebind):
    model = mlp()

    def program():
        hidden = model[0](batch(rows))
        loss = model[1](hidden).sum() + model(batch()).sum()
        hidden.data = rebind(hidden)
        loss.backward()

    compare(program, model, budget_mb=12)


def test_a_saved_result_that_is_rebound_keeps_its_old_bytes():
    model = mlp()

    def program():
        result = model(batch()).exp()
        loss = result.sum()
        result.data = torch.zeros_like(result)
        loss.backward()

    compare(program, model)


def test_a_tag_that_is_set_after_a_python_function_has_run_is_kept():
    class Scaled(Square):
        @staticmethod
        def backward(ctx, grad):
            return grad * getattr(ctx.saved_tensors[0], "scale", 1.0)

    model = mlp()

    def program():
        hidden = model[0](batch())
        loss = model[1:](Scaled.apply(hidden)).sum()
        hidden.scale = 3.0
        del hidden
        loss.backward()

    compare(program, model)


def test_a_storage_that_is_weakly_referenced_stays():
    model = mlp()

    def program():
        hidden = model[0](batch())
        reference = weakref.ref(hidden.untyped_storage())
        loss = model[1:](hidden).sum()
        del hidden
        total = torch.empty(0).set_(reference()).sum()
        loss.backward()
        return [total]

    compare(program, model)


@pytest.mark.parametrize("evaluate_at", [0, 3])
def test_python_functions_are_still_offloaded_after_an_evaluation(evaluate_at):
    managed, weight = session(12), torch.ones(1, requires_grad=True)
    for index, rows in enumerate([256] * 40 + [2048] * 3):
        with managed, torch.set_grad_enabled(index != evaluate_at):
            x = batch(rows).tanh() + weight - 1
            for _ in range(24):
                x = Square.apply(x)
            if x.requires_grad:
                x.sum().backward()
    assert managed.stats().offloaded_bytes > 0
    assert managed.stats().peak_resident_bytes <= 12 * MIB
