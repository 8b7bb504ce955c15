"""Tensors that have addresses, but get their memory only as they are touched."""

import os
import re
import signal
import tempfile
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import MIB
from torch import nn

from .harness import WIDTH, check, deep_mlp, digest, fit, run

LARGE_MIB = 32
LARGE_FLOATS = LARGE_MIB * MIB // 4
# Longer than ebbtide remembers how large the rest of the process has been.
PAUSE_SECONDS = 1.1


def with_a_large_weight():
    return nn.Sequential(deep_mlp(12), nn.Linear(WIDTH, LARGE_FLOATS // WIDTH))


def fit_fused(scope, model):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return fit(scope, model, optimizer, steps=3)


def load_code():
    with torch.device("meta"):
        with_a_large_weight()
    fit_fused(torch.enable_grad(), deep_mlp(1))


def from_a_checkpoint(start, checkpoint):
    scope = start()
    with torch.device("meta"):
        model = with_a_large_weight()
    model.load_state_dict(safetensors.torch.load_file(checkpoint), assign=True)
    return fit_fused(scope, model)


def test_weights_that_are_mapped_from_a_checkpoint():
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
        safetensors.torch.save_file(with_a_large_weight().state_dict(), file.name)
        limit_mib = 4 * LARGE_MIB + 24
        check(from_a_checkpoint, file.name, limit_mib=limit_mib, prepare=load_code)


def filled_late(start):
    scope, tables = start(), [torch.empty(LARGE_FLOATS) for _ in range(8)]
    time.sleep(PAUSE_SECONDS)
    for number, table in enumerate(reversed(tables)):
        table.fill_(number)
    with scope:
        return [digest(table.sum() for table in tables)]


def test_empty_tensors_that_are_filled_late():
    check(filled_late, limit_mib=4 * LARGE_MIB)


def filled_from_later_tensors(start, is_read):
    """As after `to_empty`, and a checkpoint that is slow to open. Either half fits."""
    scope, tables = start(), [torch.empty(LARGE_FLOATS) for _ in range(4)]
    if is_read:
        for table in tables:
            table.sum()
        # An allocation after this long has ebbtide look at the pages.
        time.sleep(PAUSE_SECONDS / 2)
        torch.ones(MIB)
    time.sleep(PAUSE_SECONDS)
    loaded = [torch.full((LARGE_FLOATS,), number + 0.5) for number in range(4)]
    for table, values in zip(tables, loaded, strict=True):
        table.copy_(values)
    with scope:
        return [digest(table.sum() for table in tables + loaded)]


@pytest.mark.parametrize("is_read", [False, True])
def test_empty_tensors_that_are_older_than_the_paging(is_read):
    check(filled_from_later_tensors, is_read, limit_mib=5 * LARGE_MIB)


def shared_mib():
    sizes = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(r"Shared_Dirty: +(\d+)", sizes)[1]) / 1024


def beside_a_forked_child(start):
    scope, tables = start(), [torch.ones(MIB) for _ in range(24)]
    if (child := os.fork()) == 0:
        signal.pause()
    try:
        before = shared_mib()
        tables += [torch.ones(MIB) for _ in range(9)]
        with scope:
            return before - shared_mib()
    finally:
        os.kill(child, signal.SIGKILL)


def test_what_a_forked_child_shares_is_not_copied():
    unshared, _, stats = run(beside_a_forked_child, limit_mib=128)
    assert 0 < stats.state_offloaded_bytes < 40 * MIB and unshared < 64
