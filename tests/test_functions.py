"""What a Python `Function` saves: it moves when that is safe, and only then."""

import gc
import weakref

import pytest
import torch
import warm
from support import MIB, batch, compare, mlp, moved_bytes, session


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
    assert moved_bytes(managed.stats()) > 0
    assert managed.stats().peak_resident_bytes <= 12 * MIB


def test_a_function_that_saves_a_view_of_what_it_wrote_does_not_hang():
    warm.run_python(
        """
        import torch
        from support import batch, compare, mlp

        class Rotate(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.mark_dirty(x.mul_(1j))
                ctx.save_for_backward(torch.view_as_real(x))
                return x

            @staticmethod
            def backward(ctx, grad):
                return grad * -1j

        model = mlp()

        def program():
            hidden = Rotate.apply(model[0](batch()).to(torch.cfloat)).abs()
            model[1:](hidden).sum().backward()

        compare(program, model, budget_mb=16)
        """
    )


def test_a_subclass_that_is_named_tensor_keeps_its_class():
    class Tensor(torch.Tensor):
        scale = 3.0

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos().as_subclass(Tensor))
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * getattr(ctx.saved_tensors[0], "scale", 1.0)

    model = mlp()

    def program():
        model[1:](Scaled.apply(model[0](batch()))).sum().backward()

    compare(program, model)


def test_a_frozen_weight_is_not_counted_as_an_activation():
    class Shift(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x + weight

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    model, frozen = mlp(), torch.nn.Parameter(batch(), requires_grad=False)

    def program():
        model[1:](Shift.apply(model[0](batch()), frozen)).sum().backward()

    assert compare(program, model).unmovable_bytes["held"] <= MIB


def test_a_graph_that_the_program_drops_is_freed_at_once():
    with session():
        held = mlp(1)(batch())
        result = Square.apply(held)
        context = weakref.ref(result.grad_fn)
        result.sum()
        del result
        gc.collect()
        assert context() is None


def test_saves_that_the_program_holds_for_long_move_once_it_lets_go():
    model = mlp(1)

    def program():
        hidden, held = model(batch()).tanh(), []
        for _ in range(20):
            held.append(hidden)
            hidden = Square.apply(hidden) / 2 + 0.25
        held.clear()
        for _ in range(40):
            hidden = Square.apply(hidden) / 2 + 0.25
        hidden.sum().backward()

    stats = compare(program, model, budget_mb=28)
    assert stats.peak_resident_bytes <= 28 * MIB
    assert stats.unmovable_bytes["held"] <= MIB
