"""Writes that ebbtide can see or foresee never change what a rerun gives.

Each is tried from the first step, when the trace may rule reruns out, and late, once
the recipes are trusted and nothing is copied.
"""

import threading

import numpy
import pytest
import torch
from support import MIB, batch
from torch import nn
from twins import FIRST_RESULT, Chain, Twins, dropped_bytes, scribble


class OverData(Chain):
    def new_addend(self):
        return batch().flip(0)


class InputInPlace(OverData):
    def strike(self):
        self.addend.add_(1)


class InputThroughView(OverData):
    def strike(self):
        self.addend[3, 5:9] += 1


class InputAsOut(OverData):
    def strike(self):
        torch.cos(self.addend, out=self.addend)


class BiasInPlace(Chain):
    @torch.no_grad()
    def strike(self):
        self.addend.add_(1)


class BiasInInferenceMode(Chain):
    @torch.inference_mode()
    def strike(self):
        self.addend.add_(1)


class BiasThroughData(Chain):
    def strike(self):
        self.addend.data.mul_(1.5)


class ForeachAdamW(Chain):
    kernel = "foreach"

    def strike(self):
        self.addend.grad = torch.ones(128)
        torch.optim.AdamW([self.addend], lr=0.5, **{self.kernel: True}).step()
        self.addend.grad = None


class FusedAdamW(ForeachAdamW):
    kernel = "fused"


@torch.library.custom_op("ebbtide_tests::scribble_", mutates_args=["tensor"])
def declared_scribble(tensor: torch.Tensor) -> None:
    scribble(tensor)


class CustomOp(OverData):
    def strike(self):
        declared_scribble(self.addend)


class ScribblesOnInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        scribble(tensor)
        return torch.zeros(())


class FunctionOnInput(OverData):
    def strike(self):
        ScribblesOnInput.apply(self.addend)


class BiasInBackward(Chain):
    def forward(self):
        loss = super().forward()
        if self.is_armed:
            loss.register_hook(self.write)
        return loss

    def write(self, gradient):
        self.addend.data.add_(1)


class OtherThread(Chain):
    def strike(self):
        writer = threading.Thread(target=self.addend.data.add_, args=(1,))
        writer.start()
        writer.join()


class DataRebound(Chain):
    def strike(self):
        self.addend.data = self.addend.data + 1


TRACED_WRITES = [
    InputInPlace,
    InputThroughView,
    InputAsOut,
    BiasInPlace,
    BiasInInferenceMode,
    BiasThroughData,
    ForeachAdamW,
    FusedAdamW,
    CustomOp,
    FunctionOnInput,
    BiasInBackward,
]
UNTRACED_WRITES = [OtherThread, DataRebound]


@pytest.mark.parametrize("program", TRACED_WRITES)
def test_an_op_whose_input_is_written_in_warmup_is_not_rerun(program):
    twins = Twins(program)
    twins.arm()
    stats = twins.settle()
    assert twins.rerunnable("aten::add") == {False}
    assert stats.offloaded_bytes >= 12 * MIB
    assert stats.recomputed_bytes <= FIRST_RESULT


@pytest.mark.parametrize("program", UNTRACED_WRITES)
def test_reruns_go_on_past_a_write_that_warmup_does_not_see(program):
    twins = Twins(program)
    twins.arm()
    twins.step()
    assert twins.step().recomputed_bytes >= 12 * MIB
    twins.settle()


@pytest.mark.parametrize("program", TRACED_WRITES + UNTRACED_WRITES)
def test_a_late_write_leaves_reruns_the_old_bytes(program):
    twins = Twins(program)
    twins.settle()
    twins.arm()
    stats = twins.step()
    assert stats.recomputed_bytes >= 12 * MIB
    assert stats.trial_bytes == 0
    twins.step()


class AfterExit(BiasInPlace):
    def step(self, scope):
        if not self.is_armed:
            return super().step(scope)
        with scope:
            loss = self()
        self.strike()
        loss.backward()
        return loss


def test_the_barrier_outlives_the_step():
    twins = Twins(AfterExit)
    twins.settle()
    twins.arm()
    assert dropped_bytes(twins.step()) >= 10 * MIB


class NumpyRefilled(OverData):
    def forward(self):
        self.array = numpy.ones((2048, 128), dtype=numpy.float32)
        self.addend = torch.from_numpy(self.array) if self.is_armed else self.inputs
        return super().forward()

    def strike(self):
        self.array += 1


class FunctionOnActivation(Chain):
    def block(self, hidden):
        hidden = super().block(hidden)
        if self.is_armed:
            ScribblesOnInput.apply(hidden)
        return hidden


class FillsItsResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, factory):
        result = factory(tensor)
        result.untyped_storage().copy_(tensor.untyped_storage())
        scribble(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class FunctionFillsZeros(Chain):
    factory = staticmethod(torch.zeros_like)

    def block(self, hidden):
        hidden = super().block(hidden)
        return FillsItsResult.apply(hidden, self.factory) if self.is_armed else hidden


class FunctionFillsEmpty(FunctionFillsZeros):
    factory = staticmethod(torch.empty_like)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "program",
    [
        NumpyRefilled,
        FunctionOnActivation,
        FunctionFillsZeros,
        FunctionFillsEmpty,
    ],
)
def test_a_value_that_no_recipe_can_vouch_for_is_offloaded(program, is_late):
    twins = Twins(program)
    if is_late:
        assert twins.settle().recomputed_bytes >= 12 * MIB
    twins.arm()
    for _ in range(3):
        stats = twins.step()
        assert stats.offloaded_bytes >= 12 * MIB
        assert max(stats.recomputed_bytes, stats.trial_bytes) <= FIRST_RESULT


class ScribblesOnSave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.save_for_backward(tensor)
        return torch.zeros(())

    @staticmethod
    def backward(ctx, gradient):
        scribble(*ctx.saved_tensors)


class FunctionOnSave(Chain):
    """The Function's backward runs first, and writes what every recipe reads."""

    def forward(self):
        self.row = self.addend * 2
        loss, row = super().forward(), self.row
        del self.row
        return loss + ScribblesOnSave.apply(row) if self.is_armed else loss

    def block(self, hidden):
        return hidden.sin() + self.row


def test_a_function_may_write_its_save_in_backward():
    early, late = Twins(FunctionOnSave), Twins(FunctionOnSave)
    early.arm()
    assert early.settle().offloaded_bytes >= 12 * MIB
    assert early.session.stats().recomputed_bytes <= FIRST_RESULT
    late.settle()
    late.arm()
    assert late.step().recomputed_bytes >= 12 * MIB


class NumpyWeight(Chain):
    """As a checkpoint that is mapped from its file gives."""

    def new_addend(self):
        return nn.Parameter(torch.from_numpy(torch.randn(128).numpy().copy()))


def test_a_weight_in_foreign_memory_may_be_read_by_a_rerun():
    assert Twins(NumpyWeight).settle().recomputed_bytes >= 12 * MIB


class SharedWeight(Chain):
    """Another process may write it, as in Hogwild training."""

    def new_addend(self):
        return super().new_addend().share_memory_()


def test_a_weight_in_shared_memory_is_not_read_by_a_rerun():
    twins = Twins(SharedWeight)
    assert twins.settle().offloaded_bytes >= 12 * MIB
    assert twins.rerunnable("aten::add") == {False}


class LargeWriteAfterExit(AfterExit):
    def new_addend(self):
        return nn.Parameter(batch().flip(0))


def test_what_the_barrier_copies_between_steps_is_reported_with_the_next():
    twins = Twins(LargeWriteAfterExit)
    assert twins.settle().preserved_bytes == 0
    twins.arm()
    twins.step()
    twins.arm(False)
    assert twins.step().preserved_bytes == MIB


@torch.library.custom_op("ebbtide_tests::normalise", mutates_args=[])
def normalise(running_mean: torch.Tensor, training: int) -> torch.Tensor:
    return running_mean + training


class CustomOpThatLooksLikeBatchNorm(OverData):
    def strike(self):
        normalise(self.gain.detach(), 1)


def test_a_custom_op_may_give_its_arguments_any_names():
    twins = Twins(CustomOpThatLooksLikeBatchNorm)
    twins.arm()
    assert twins.settle().recomputed_bytes >= 10 * MIB
