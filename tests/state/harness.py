"""Runs a whole program twice, each time in a new process: plain, and under a limit.

A program is a function that calls ``start()`` where a user would make the session,
and returns results that must be the same both times.
"""

import contextlib
import hashlib
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import warm
from support import MIB, status_mib
from torch import nn

from ebbtide import OffloadConfig, OffloadSession, OffloadWarning

WIDTH, DEPTH = 1024, 16
WEIGHTS_MIB = 64
# What the process may take before a sample shows it.
SLACK_MIB = 6


def deep_mlp(depth=DEPTH):
    def block():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())

    return nn.Sequential(*(block() for _ in range(depth)))


def loss_of(model):
    return model(torch.randn(8, WIDTH)).square().mean()


def digest(tensors):
    """It reads one at a time, through a copy."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(tensor.detach().clone().flatten().view(torch.uint8).numpy())
    return state.hexdigest()


def fit(scope, model, optimizer, steps=4, between=lambda step: None):
    """Train, and give the bits of each loss and of the last weights."""
    losses = []
    for step in range(steps):
        with scope:
            loss = loss_of(model)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        between(step)
        losses.append(loss.item().hex())
    return [*losses, digest(model.parameters())]


def forget_peak():
    Path("/proc/self/clear_refs").write_text("5")


class Start:
    """Makes the program's session, or nothing in the plain run."""

    def __init__(self, limit_mib):
        self.is_plain = limit_mib is None
        self.before = status_mib("VmRSS")
        self.limit_mib = limit_mib
        self.session = None

    def config(self, **settings):
        limit = int((self.before + self.limit_mib) * MIB)
        return OffloadConfig(max_memory=limit, device="cpu", **settings)

    def __call__(self, **settings):
        if self.is_plain:
            return contextlib.nullcontext()
        self.session = OffloadSession(self.config(**settings))
        return self.session


def load_code():
    """Code that is loaded at its first use is no part of what a program adds."""
    small = deep_mlp(1)
    fit(contextlib.nullcontext(), small, torch.optim.AdamW(small.parameters()), 1)
    OffloadSession(OffloadConfig(1)).close()


def serve(program, arguments, limit_mib, prepare):
    torch.set_num_threads(1)
    warnings.simplefilter("error", OffloadWarning)
    load_code()
    if prepare:
        prepare()
    torch.manual_seed(0)
    forget_peak()
    start = Start(limit_mib)
    results = program(start, *arguments)
    stats = start.session and start.session.stats()
    return results, status_mib("VmHWM") - start.before, stats


def run(program, *arguments, limit_mib=None, prepare=None):
    """Give the program's results, its peak in MiB and its session's last figures."""
    with ProcessPoolExecutor(1, warm.processes()) as pool:
        return pool.submit(serve, program, arguments, limit_mib, prepare).result(300)


def check(program, *arguments, limit_mib=WEIGHTS_MIB, prepare=None):
    """The program keeps its bits and the limit, by paging state. Gives its figures."""
    expected, plain_peak, _ = run(program, *arguments, prepare=prepare)
    results, peak, stats = run(
        program, *arguments, limit_mib=limit_mib, prepare=prepare
    )
    assert results == expected and results
    assert peak <= limit_mib + SLACK_MIB
    assert plain_peak > 1.5 * limit_mib
    assert stats.state_offloaded_bytes > 0 and stats.state_read_bytes > 0
    return stats
