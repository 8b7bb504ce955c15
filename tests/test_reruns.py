"""Programs whose reruns need care keep their bits, random state and buffers."""

import gc

import pytest
import torch
import warm
from support import MIB
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from twins import Chain, Twins, dropped_bytes


class Dropout(Chain):
    """On the CPU its mask is `empty_like`, then `bernoulli_`, then `div_`."""

    witness = "aten::bernoulli_"

    def block(self, hidden):
        return functional.dropout(hidden, 0.1)


class FusedDropout(Chain):
    """It takes no generator itself."""

    witness = "aten::native_dropout"
    # Its small masks keep parts of many pages in use.
    budget_mb = 28

    def block(self, hidden):
        return torch.native_dropout(hidden.sin(), 0.1, True)[0]


class OwnGenerator(Chain):
    witness = "aten::rand"

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def block(self, hidden):
        return hidden * torch.rand(hidden.shape, generator=self.generator)

    def step(self, scope):
        return super().step(scope) + torch.rand((), generator=self.generator)


class DrawsInBackward(Dropout):
    def block(self, hidden):
        hidden = super().block(hidden)
        hidden.register_hook(lambda gradient: gradient + torch.rand(()))
        return hidden


class BatchNorm(Chain):
    witness = "aten::native_batch_norm"

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(128)

    def block(self, hidden):
        return self.norm(hidden)


class FrozenBatchNorm(BatchNorm):
    def __init__(self):
        super().__init__()
        self.norm.eval()


class LayerNorm(Chain):
    """One rerun gives three results."""

    witness = "aten::native_layer_norm"

    def block(self, hidden):
        return functional.layer_norm(hidden, [128], self.gain, self.addend)


class Autocast(Chain):
    witness = "aten::_to_copy"
    depth = 20

    def __init__(self):
        super().__init__()
        self.inputs = self.inputs.view(-1, 8)
        self.gain = nn.Parameter(torch.randn(8))
        self.linear = nn.Linear(8, 8)

    def block(self, hidden):
        return self.linear(hidden).float().sin()

    @torch.autocast("cpu")
    def forward(self):
        return super().forward()


class AutocastOfOpsThatOnlyCudaCasts(LayerNorm):
    @torch.autocast("cpu")
    def forward(self):
        return super().forward()


class AutocastInBackwardOnly(Chain):
    witness = "aten::mm"

    def __init__(self):
        super().__init__()
        self.inputs = self.inputs.view(-1, 8)
        self.gain = nn.Parameter(torch.randn(8))
        self.matrix = torch.randn(8, 8) / 3

    def block(self, hidden):
        return hidden.sin() @ self.matrix

    def step(self, scope):
        with scope:
            loss = self()
            with torch.autocast("cpu"):
                loss.backward()
        return loss


class InPlaceChain(Chain):
    witness = "aten::mul_"

    def block(self, hidden):
        return hidden.sin().add_(self.addend).mul_(1.5).sub_(0.25)


class InPlaceOnPartOfAValue(Chain):
    witness = "aten::mul_"

    def block(self, hidden):
        hidden = super().block(hidden)
        hidden[:, ::2].mul_(1.5)
        return hidden


class InPlaceUnseenByAutograd(Chain):
    witness = "aten::mul_"

    def block(self, hidden):
        hidden = super().block(hidden)
        hidden.data.mul_(1.5)
        return hidden


class InPlaceAfterARead(Chain):
    """The old version has a reader of its own, so a rerun may not overwrite it."""

    witness = "aten::mul_"
    depth = 14

    def block(self, hidden):
        first = super().block(hidden)
        second = first + 1
        return first.mul_(1.5) + second.sin()


class Strided(Chain):
    """A rerun must read the same window, with the same strides."""

    witness = "aten::cat"

    def block(self, hidden):
        left, right = hidden.sin().T.chunk(2)
        return torch.cat([-right.T, left.T], dim=1) + self.addend


class ThreeDimensionalMatmul(AutocastInBackwardOnly):
    """Its result passes through `_unsafe_view`, whose schema hides the alias."""

    step = Chain.step

    def __init__(self):
        super().__init__()
        self.inputs = self.inputs.view(4, -1, 8)


@pytest.mark.parametrize(
    "program",
    [
        Dropout,
        FusedDropout,
        OwnGenerator,
        DrawsInBackward,
        BatchNorm,
        FrozenBatchNorm,
        LayerNorm,
        Autocast,
        AutocastOfOpsThatOnlyCudaCasts,
        AutocastInBackwardOnly,
        InPlaceChain,
        InPlaceOnPartOfAValue,
        InPlaceUnseenByAutograd,
        InPlaceAfterARead,
        Strided,
        ThreeDimensionalMatmul,
    ],
)
def test_reruns_alone_hold_the_budget(program):
    class Deeper(program):
        """Reruns alone suffice even if the process's overhead takes all that it may."""

        depth = program.depth + 16
        budget_mb = program.budget_mb + 13

    twins = Twins(Deeper)
    stats = twins.settle()
    assert True in twins.rerunnable(program.witness)
    assert stats.recomputed_bytes >= 10 * MIB
    assert stats.offloaded_bytes == 0


@pytest.mark.parametrize("program", [Dropout, BatchNorm, InPlaceChain])
def test_reruns_and_offloads_mix(program):
    twins = Twins(program, planner="joint")
    twins.step()
    for _ in range(3):
        stats = twins.step()
        assert stats.replayed
        assert stats.recomputed_bytes + stats.offloaded_bytes >= 10 * MIB


class UpdatesStatistics(Chain):
    """Its schema does not declare the write, and no checksum would show a second."""

    witness = "aten::batch_norm_update_stats"

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(128))
        self.register_buffer("variance", torch.ones(128))

    def block(self, hidden):
        hidden = hidden.sin()
        if self.is_armed:
            statistics = hidden.detach(), self.mean, self.variance, 0.1
            return hidden + torch.batch_norm_update_stats(*statistics)[0]
        return hidden + self.addend


class Lstm(Chain):
    """oneDNN leaves part of the workspace that it saves unwritten."""

    witness = "aten::mkldnn_rnn_layer"
    budget_mb = 20

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(128, 128)

    def block(self, hidden):
        hidden = super().block(hidden)
        if self.is_armed:
            return hidden + self.lstm(hidden[:8, None])[0].sum(0)
        return hidden


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("program", [UpdatesStatistics, Lstm])
def test_an_op_that_was_not_audited_is_never_rerun(program, is_late):
    twins = Twins(program, min_storage_bytes=0)
    if is_late:
        twins.settle()
    twins.arm()
    for _ in range(5):
        stats = twins.step()
    assert stats.recomputed_bytes + stats.offloaded_bytes >= 10 * MIB
    if not is_late:
        assert twins.rerunnable(program.witness) == {False}


@torch.compile
def fused(hidden):
    return hidden.cos() * 1.5


class Compiled(Chain):
    depth = 14

    def block(self, hidden):
        hidden = super().block(hidden)
        return fused(hidden) if self.is_armed else hidden.cos() * 1.5


def test_a_compiled_region_is_offloaded_whenever_it_first_appears():
    early, late = Twins(Compiled), Twins(Compiled)
    early.arm()
    assert early.settle().offloaded_bytes > 0
    assert late.settle().recomputed_bytes >= 10 * MIB
    late.arm()
    for _ in range(3):
        assert late.step().offloaded_bytes > 0


class RetainsGraph(Chain):
    def step(self, scope):
        with scope:
            loss = self()
            loss.backward(retain_graph=True)
            if self.is_armed:
                self.addend.data.add_(1)
            loss.backward()
        return loss


def test_a_retained_graph_gives_its_values_twice():
    twins = Twins(RetainsGraph)
    assert twins.settle().recomputed_bytes > 0
    twins.arm()
    assert twins.step().recomputed_bytes > 0


class GradientPenalty(Chain):
    budget_mb = 40

    def step(self, scope):
        with scope:
            (slope,) = torch.autograd.grad(self(), self.gain, create_graph=True)
            penalty = slope.square().sum()
            penalty.backward()
        return penalty


def test_a_second_derivative_passes_through_rerun_values():
    assert Twins(GradientPenalty).settle().recomputed_bytes > 0


class BackwardAfterExit(Chain):
    def step(self, scope):
        if not self.is_armed:
            return super().step(scope)
        with scope:
            loss = self()
        if hasattr(scope, "close"):
            scope.close()
            gc.collect()
        loss.backward()
        return loss


def test_backward_may_come_after_the_step_and_after_the_session():
    twins = Twins(BackwardAfterExit)
    twins.settle()
    twins.arm()
    assert dropped_bytes(twins.step()) >= 10 * MIB


class Interrupted(Chain):
    def strike(self):
        raise KeyboardInterrupt


def test_a_step_that_is_interrupted_with_values_dropped_leaves_the_next_unharmed():
    twins = Twins(Interrupted)
    twins.settle()
    twins.arm()
    with pytest.raises(KeyboardInterrupt):
        twins.managed.step()
    twins.arm(False)
    stats = twins.step()
    assert stats.recomputed_bytes >= 12 * MIB
    assert stats.trial_bytes == 0


class KeepsLosses(Chain):
    def __init__(self):
        super().__init__()
        self.losses, self.batches = [], []

    def step(self, scope):
        self.addend = self.inputs + 1
        self.batches.append(StorageWeakRef(self.addend.untyped_storage()))
        self.losses.append(super().step(scope))
        return self.losses[-1]

    def new_addend(self):
        return None


def test_a_loss_that_is_kept_does_not_keep_what_recipes_read():
    twins = Twins(KeepsLosses)
    assert twins.settle().recomputed_bytes >= 12 * MIB
    program = twins.managed.program
    program.addend = None
    assert {batch.expired() for batch in program.batches} == {True}


def test_memory_stays_flat_over_many_steps_with_reruns():
    result = warm.run_python("""
        import torch
        from support import session, status_mib
        from twins import Chain

        class Small(Chain):
            depth = 100

            def block(self, hidden):
                return torch.nn.functional.dropout(super().block(hidden), 0.1)

        torch.set_num_threads(1)
        program, levels, recomputed = Small(), [], 0
        program.inputs = program.inputs[:64].clone()
        managed = session(5, planner="recompute", min_storage_bytes=0)
        for step in range(200):
            program.step(managed)
            recomputed += managed.stats().recomputed_bytes > 0
            levels.append(status_mib("VmRSS"))
        print(recomputed, min(levels[-20:]) - max(levels[66:80]))
    """)
    steps_with_reruns, growth_mib = map(float, result.stdout.split())
    assert steps_with_reruns >= 190
    assert growth_mib < 2
