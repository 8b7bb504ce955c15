"""Assumptions that the shim makes of the installed torch."""

import re

import pytest
import torch
from support import MIB, ROOT, batch, compare, mlp, run_python, session
from torch.utils.checkpoint import checkpoint

from ebbtide import Trace, _torch_names
from ebbtide._shim_build import Torch


def test_the_hooking_engine_accounts_for_every_virtual():
    """One that a new torch adds would silently lose Python's override."""
    header = Torch.imported().include / "torch/csrc/autograd/engine.h"
    virtuals = re.findall(r"virtual [^(;~]+?\s(\w+)\(", header.read_text())
    source = (ROOT / "crates/libtorch/shim/hooking.cpp").read_text()
    assert "get_default_saved_variable_hooks" in virtuals
    assert [name for name in virtuals if not re.search(rf"\b{name}\b", source)] == []


@pytest.mark.parametrize(
    ("constant", "value", "said"),
    [
        ("COMPILED_CLASS", "Renamed", "class Renamed in torch._functorch"),
        ("COMPILED_MODULE", "torch.gone.away", "CompiledFunction in torch.gone.away"),
        ("KEEPING_MODULES", ["torch.storage.inner"], "module torch.storage.inner"),
        ("OPERATORS", {"aten::gone": ""}, "operator aten::gone(...)"),
        ("OPERATORS", {"aten::mm": "self mask"}, "aten::mm(self, mask, ...)"),
    ],
)
def test_a_torch_that_lacks_a_name_is_refused(monkeypatch, constant, value, said):
    monkeypatch.setattr(_torch_names, constant, value)
    with pytest.raises(RuntimeError, match=f"{re.escape(said)}.* upgrade ebbtide"):
        _torch_names.require_known()


def test_the_names_are_checked_at_start_up_without_the_compiler():
    run_python("""
        import sys, pytest
        from ebbtide import OffloadSession, _torch_names
        known, _torch_names.COMPILED_CLASS = _torch_names.COMPILED_CLASS, "Renamed"
        with pytest.raises(RuntimeError, match="has no class Renamed"):
            OffloadSession()
        _torch_names.COMPILED_CLASS = known
        OffloadSession()
        assert not {"torch._dynamo", _torch_names.COMPILED_MODULE} & set(sys.modules)
    """)


def test_the_modules_that_are_checked_are_those_that_rust_knows():
    source = (ROOT / "crates/libtorch/src/admission.rs").read_text()
    listed = re.search(r"const KEEPING_MODULES.*?= \[(.*?)\]", source, re.DOTALL)[1]
    assert set(re.findall('"(.*?)"', listed)) == set(_torch_names.KEEPING_MODULES)


def test_a_custom_op_defined_during_a_step_is_traced_as_one_op(tmp_path):
    """Newer torches call such an op without the dispatcher, unless told not to."""
    managed = session()
    with managed:

        @torch.library.custom_op("ebbtide_tests::late_sine", mutates_args=[])
        def late_sine(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.sin()

        (late_sine(batch()) * batch().requires_grad_()).sum().backward()
    managed.save_trace(tmp_path / "trace.json")
    names = {op.name for op in Trace.load(tmp_path / "trace.json").ops}
    assert "ebbtide_tests::late_sine" in names
    assert "aten::sin" not in names


def test_the_inputs_of_torchs_checkpoint_move():
    """Newer torches save them outside any Function."""
    model = mlp(16)

    def program():
        hidden = batch().requires_grad_()
        first = hidden
        for block in model:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        hidden.sum().backward()
        return [first.grad]

    stats = compare(program, model)
    assert stats.peak_resident_bytes <= 8 * MIB < stats.unmanaged_peak_bytes


def test_a_checkpoints_rerun_sees_the_attributes_of_its_input():
    model = mlp()

    def program():
        hidden = model(batch())
        hidden.scale = 3
        checkpoint(
            lambda x: (x * x.scale).sin().sum(), hidden, use_reentrant=False
        ).backward()

    compare(program, model)
