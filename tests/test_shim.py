"""Assumptions that the shim makes of the installed torch."""

import re
from pathlib import Path

import torch
from support import ROOT


def test_the_hooking_engine_accounts_for_every_virtual():
    """One that a new torch adds would silently lose Python's override."""
    header = Path(torch.__file__).parent / "include/torch/csrc/autograd/engine.h"
    virtuals = re.findall(r"virtual [^(;~]+?\s(\w+)\(", header.read_text())
    source = (ROOT / "crates/libtorch/shim/saves.cpp").read_text()
    assert "get_default_saved_variable_hooks" in virtuals
    assert [name for name in virtuals if not re.search(rf"\b{name}\b", source)] == []
