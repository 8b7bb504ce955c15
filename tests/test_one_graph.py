"""A model that is compiled as one graph keeps its budget, and its bits."""

import contextlib
import functools
import json

import pytest
import torch
import warm
from support import (
    MIB,
    PLAIN,
    assert_same,
    batch,
    compare,
    mlp,
    session,
    take_gradients,
)
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache

from ebbtide import _compiled

pytestmark = pytest.mark.filterwarnings("error::ebbtide.OffloadWarning")

# The graph saves 31 MiB.
MODEL, BUDGET_MB = mlp(16), 12


def loss_of(inputs):
    """With the loss inside, backward writes some of the saves in place."""
    return MODEL(inputs).square().mean()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def gradients(scope, compiled, rows=2048):
    with scope:
        compiled(batch(rows)).backward()
    return take_gradients(MODEL)


def assert_was_paged(managed):
    stats = managed.stats()
    assert stats.peak_resident_bytes <= BUDGET_MB * MIB, stats
    assert stats.offloaded_bytes >= stats.unmanaged_peak_bytes - BUDGET_MB * MIB > 0


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_it_is_paged_from_the_step_that_compiles_it(backend):
    compiled = torch.compile(loss_of, backend=backend, fullgraph=True)
    expected, managed = gradients(PLAIN, compiled), session(BUDGET_MB)
    torch.compiler.reset()
    misses = counters["inductor"]["fxgraph_cache_miss"]
    for _ in range(4):
        assert_same(gradients(managed, compiled), expected)
        assert_was_paged(managed)
    stats = managed.stats()
    assert stats.replayed and stats.floor_bytes < 8 * MIB
    # No save leaves twice, and the session has changed no key of Inductor's cache.
    assert stats.offloaded_bytes < 31 * MIB
    assert counters["inductor"]["fxgraph_cache_miss"] == misses


def test_one_that_fits_moves_nothing():
    compiled, managed = torch.compile(loss_of), session(100)
    expected = gradients(PLAIN, compiled)
    for _ in range(4):
        assert_same(gradients(managed, compiled), expected)
        assert managed.stats().offloaded_bytes == 0


def test_it_is_paged_after_inductor_has_forgotten_its_code():
    compiled, managed = torch.compile(loss_of), session(BUDGET_MB)
    expected = gradients(PLAIN, compiled)
    PyCodeCache.cache_clear()
    assert_same(gradients(managed, compiled), expected)
    assert_was_paged(managed)


def test_its_kernels_are_named_by_its_call(tmp_path):
    managed = session(BUDGET_MB)
    gradients(managed, torch.compile(loss_of))
    managed.save_trace(tmp_path / "step.json")
    ops = json.loads((tmp_path / "step.json").read_text())["ops"]
    origins = [op["origin"] for op in ops if op["name"].startswith(("cpp_", "empty_"))]
    assert origins[-1]["pass"] == {"backward_of": "a compiled graph"}
    assert all("test_one_graph.py:" in it["site"]["line"] for it in origins)


def test_saves_that_it_did_not_make_count_towards_too_many():
    def with_more(inputs, more):
        return (more @ MODEL[0][0].weight[0]).sum() + loss_of(inputs)

    # Its own 31 MiB are under three quarters of this, and with 16 more they are over.
    compiled, managed = torch.compile(with_more, backend="aot_eager"), session(60)

    def call(inputs):
        return compiled(inputs, batch(16 * 2048))

    expected = gradients(PLAIN, call)
    assert_same(gradients(managed, call), expected)
    assert 0 < managed.stats().floor_bytes < 31 * MIB


def test_batches_may_grow_and_shrink():
    compiled = torch.compile(loss_of, backend="aot_eager", dynamic=True)
    managed = session(BUDGET_MB)
    for rows in (2048, 2048, 300, 2500, 1500, 2048):
        expected = gradients(PLAIN, compiled, rows)
        assert_same(gradients(managed, compiled, rows), expected)
        if rows > 300:
            assert_was_paged(managed)
    assert managed.stats().replayed


def test_two_calls_may_wait_for_backward():
    compiled = torch.compile(loss_of)

    def program():
        (compiled(batch()) + compiled(batch().neg())).backward()

    stats = compare(program, MODEL, BUDGET_MB)
    assert stats.peak_resident_bytes <= BUDGET_MB * MIB


@torch._functorch.config.patch(donated_buffer=False)
def test_a_graph_that_is_retained_is_paged_in_each_backward_pass():
    compiled = torch.compile(loss_of)

    def program():
        loss = compiled(batch())
        loss.backward(retain_graph=True)
        loss.backward()

    stats = compare(program, MODEL, BUDGET_MB)
    assert stats.peak_resident_bytes <= BUDGET_MB * MIB


@contextlib.contextmanager
def unobserved():
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


@pytest.mark.parametrize("when", ["unobserved", "after the step", "after closing"])
def test_a_backward_pass_that_nobody_announces_finds_the_saves(when):
    compiled, managed = torch.compile(loss_of), session(BUDGET_MB)
    expected = gradients(PLAIN, compiled)
    for _ in range(3):
        gradients(managed, compiled)
    with managed:
        loss = compiled(batch())
        if when == "unobserved":
            with unobserved():
                loss.backward()
    assert managed.stats().offloaded_bytes > 16 * MIB
    if when == "after closing":
        managed.close()
    if when != "unobserved":
        loss.backward()
    assert_same(take_gradients(MODEL), expected)


def test_a_step_works_after_one_that_failed_inside_the_graph(monkeypatch):
    from torch._inductor.select_algorithm import extern_kernels

    compiled, managed = torch.compile(loss_of), session(BUDGET_MB)
    expected = gradients(PLAIN, compiled)
    gradients(managed, compiled)
    left = iter(range(12))

    def failing(*args, plain=extern_kernels.mm, **kwargs):
        return plain(*args, **kwargs) if next(left, None) is not None else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(extern_kernels, "mm", failing)
        gradients(managed, compiled)
    assert_same(gradients(managed, compiled), expected)
    assert_was_paged(managed)


def test_a_kernel_that_fails_before_a_rerun_raises_its_own_error(monkeypatch):
    left = 10**6

    def launch(kernel, *args):
        nonlocal left
        left -= 1
        if left < 0:
            raise MemoryError
        return kernel(*args)

    def wrap_globals(sight, names, plain=_compiled._Sight._wrap_globals):
        for name in [it for it in names if it.startswith("cpp_fused")]:
            kernel = functools.partial(launch, names[name])
            names[name] = sight._wrap_launch((kernel, name, torch.OutOfMemoryError))
        plain(sight, names)

    monkeypatch.setattr(_compiled._Sight, "_wrap_globals", wrap_globals)
    compiled, front = torch.compile(loss_of), mlp(8)
    managed = session(BUDGET_MB, front, list(front), planner="recompute")

    def step(scope):
        gradients(scope, lambda inputs: compiled(front(inputs)))
        return take_gradients(front)

    expected = step(PLAIN)
    left = 10**6
    step(managed)
    launches = 10**6 - left
    for failing in range(launches - 3, launches):
        left = failing
        with pytest.raises(MemoryError):
            step(managed)
        left = 10**6
        assert_same(step(managed), expected)
    assert managed.stats().recomputed_bytes > 0


@pytest.mark.parametrize(
    ("source", "is_plain"),
    [
        ("k = async_compile.triton('k', '')\nasync_compile.wait(globals())", True),
        ("k = async_compile.cutedsl('k', '')", False),
        ("entry = CppWrapperCodeCache.load_pybinding()", False),
        ("create_1d_tma_descriptor(buf0.data_ptr(), 64)", False),
    ],
)
def test_code_that_may_keep_an_address_is_left_alone(source, is_plain):
    assert _compiled._is_plain(source) == is_plain


def test_the_real_peak_is_within_the_budget_from_the_first_step():
    result = warm.run_python("""
        from test_one_graph import *
        from support import status_mib
        from state.harness import forget_peak

        torch.set_num_threads(1)
        compiled = torch.compile(loss_of)
        expected = gradients(PLAIN, compiled)
        managed = session(BUDGET_MB)
        forget_peak()
        before = status_mib("VmRSS")
        for _ in range(3):
            actual = gradients(managed, compiled)
        print(status_mib("VmHWM") - before, managed.stats().unmanaged_peak_bytes / MIB)
        assert_same(actual, expected)
    """)
    peak, unmanaged = map(float, result.stdout.split())
    two_steps_gradients, sessions_own = 2, 3
    assert unmanaged > 32
    assert peak <= BUDGET_MB + two_steps_gradients + sessions_own
