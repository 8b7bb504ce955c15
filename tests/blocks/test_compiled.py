"""Layers that are compiled one by one are rerun, and never compiled again for it."""

import pytest
import torch
from support import MIB, PLAIN
from torch import nn

from ebbtide import OffloadWarning

from .programs import (
    WIDTH,
    Gated,
    Stack,
    assert_offloads_instead,
    assert_reruns_blocks,
    twins_of,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Layers(Stack):
    layer = Gated
    budget_mb = 34

    def __init__(self):
        super().__init__()
        self.inputs.requires_grad_()

    def call(self, layer, hidden):
        return layer(hidden, scale=0.5)


class InPlace(Layers):
    def __init__(self):
        super().__init__()
        for layer in self.layers:
            layer.compile()


class Wrapped(Layers):
    def __init__(self):
        super().__init__()
        compiled = (torch.compile(layer, backend="aot_eager") for layer in self.layers)
        self.layers = nn.ModuleList(compiled)


@pytest.mark.parametrize("program", [InPlace, Wrapped])
def test_compiled_layers_are_rerun_with_no_new_compilation(program):
    twins = twins_of(program)
    twins.managed.scope = PLAIN
    twins.plain.step(), twins.managed.step()
    twins.rebudget(program.budget_mb)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_reruns_blocks(twins)
        # Another budget has another plan.
        twins.rebudget(program.budget_mb + 10)
        assert twins.settle().recomputed_bytes > 0


def test_the_first_step_may_be_the_one_that_compiles():
    twins = twins_of(Wrapped)
    # What the compiler adds to the process takes up to a quarter of the budget.
    twins.rebudget(40)
    twins.managed.step(), twins.plain.step()
    assert_reruns_blocks(twins)


def test_a_compiled_write_to_a_tensor_in_a_dict_is_not_repeated():
    class Decaying(Gated):
        def __init__(self):
            super().__init__()
            self.extras = {"shift": torch.ones(WIDTH)}

        def forward(self, x, *, scale):
            return super().forward(x + self.extras["shift"].mul_(0.9), scale=scale)

    program = type("Program", (InPlace,), {"layer": Decaying})
    assert_offloads_instead(twins_of(program))


class OneGraph(Layers):
    budget_mb = 200

    def __init__(self):
        super().__init__()
        self.compile(backend="aot_eager", fullgraph=True)


def test_one_graph_keeps_its_bits_and_gets_advice_once():
    twins = twins_of(OneGraph)
    with pytest.warns(OffloadWarning, match="compiling each layer") as said:
        stats = [twins.step() for _ in range(3)]
    assert len(said) == 1
    assert stats[-1].replayed and stats[-1].unmanaged_peak_bytes > 30 * MIB
