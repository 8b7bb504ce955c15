"""`ebbtide.enable` finds the steps of programs that mark none."""

import _thread
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    MIB,
    PLAIN,
    assert_same,
    batch,
    loss_of,
    mlp,
    moved_bytes,
    session,
    step,
    take_gradients,
)

import ebbtide
from ebbtide import OffloadConfig, OffloadSession

from . import programs


def weights_after(program):
    torch.manual_seed(0)
    return [weight for model in program() for weight in model.parameters()]


@pytest.mark.parametrize(
    ("program", "steps_per_iteration", "budget_mb"),
    [
        (programs.accumulation_and_evaluation, 2, 8),
        (programs.gan, 3, 8),
        (programs.gradient_penalty, 1, 14),
        (programs.two_losses_over_one_graph, 1, 8),
        (programs.no_modules_and_no_optimizer, 1, 8),
        (programs.closure, 1, 8),
        (programs.preferences, 1, 10),
        (programs.sampled_rewards, 1, 10),
        (programs.diffusion, 1, 8),
        (programs.whisper_with_checkpointing, 1, 9),
        (programs.compiled_with_graph_breaks, 1, 12),
        (programs.lightning, 1, 8),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_a_program_keeps_its_bits_and_follows_plans(
    enabled, program, steps_per_iteration, budget_mb
):
    expected = weights_after(program)
    managed = enabled(budget_mb)
    assert_same(weights_after(program), expected)
    assert len(managed.steps) == steps_per_iteration * programs.ITERATIONS
    last_iteration = managed.steps[-steps_per_iteration:]
    assert all(it.replayed for it in last_iteration)
    assert all(it.peak_resident_bytes <= budget_mb * MIB for it in last_iteration)
    assert sum(map(moved_bytes, last_iteration)) > 0
    assert OffloadSession.get_active() is None


def test_a_found_step_covers_what_a_marked_one_does(enabled):
    model, marked = mlp(), session()
    for _ in range(3):
        step(marked, model)
    found = enabled()
    for _ in range(3):
        step(PLAIN, model)
    ours, theirs = found.stats(), marked.stats()
    # The batch is older than a step that is found.
    assert ours.unmanaged_peak_bytes == pytest.approx(
        theirs.unmanaged_peak_bytes, abs=2 * MIB
    )
    assert moved_bytes(ours) > 0


@pytest.mark.parametrize("is_leaf", [True, False])
def test_the_save_that_begins_a_step_is_plain_autograds(enabled, is_leaf):
    def gradient():
        weight, rows = torch.ones(128, requires_grad=True), batch()
        rows = rows if is_leaf else rows.requires_grad_().clone()
        loss = (rows * weight).sum()
        rows.data = torch.ones_like(rows)
        return torch.autograd.grad(loss, weight)

    expected, managed = gradient(), enabled()
    assert_same(gradient(), expected)
    assert len(managed.steps) == 1


def test_a_small_jacobian_makes_no_steps(enabled):
    managed = enabled()
    torch.autograd.functional.jacobian(torch.sin, torch.ones(8))
    assert managed.steps == []


def test_skip_offload_can_still_be_compiled(enabled):
    enabled()
    skipping = ebbtide.skip_offload(lambda rows: rows.sin())
    assert_same(
        [torch.compile(skipping, backend="eager", fullgraph=True)(torch.ones(8))],
        [torch.ones(8).sin()],
    )


def test_a_session_that_the_program_drops_is_freed(enabled):
    enabled()
    step(own := session(), mlp())
    own = weakref.ref(own)
    assert own() is None


def test_a_new_model_ends_the_step_of_a_trial_call(enabled):
    managed, trial = enabled(), loss_of(mlp())
    assert OffloadSession.get_active() is managed
    mlp()
    assert OffloadSession.get_active() is None
    trial.backward()


def train_on_a_second_thread(model):
    with ThreadPoolExecutor(1, "second") as pool:
        return pool.submit(step, PLAIN, model).result()


def test_a_thread_that_cannot_have_its_turn_is_warned_of(enabled):
    model, expected = mlp(), step(PLAIN, mlp())
    enabled(64)
    trial = loss_of(model)
    with pytest.warns(ebbtide.OffloadWarning, match="'second_0' trains while another"):
        assert_same(train_on_a_second_thread(model), expected)
    trial.backward()


def test_under_strict_that_is_an_error_for_that_thread_alone(enabled):
    model, expected = mlp(), step(PLAIN, mlp())
    enabled(64, strict=True)
    trial = loss_of(model)
    with pytest.raises(RuntimeError, match="'second_0' trains while another"):
        train_on_a_second_thread(model)
    trial.backward()
    model.zero_grad()
    assert_same(train_on_a_second_thread(model), expected)


def test_building_a_model_begins_no_step(enabled):
    enabled()
    torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(512, 512))
    with torch.device("meta"):
        torch.nn.Linear(512, 512)(torch.empty(512, 512))
    with torch.no_grad():
        loss_of(mlp())
    assert OffloadSession.get_active() is None


def test_evaluation_that_forgets_no_grad_is_held_and_makes_no_plans(enabled):
    model, managed = mlp(), enabled()
    for _ in range(5):
        result = model(batch())
    assert managed.stats().offloaded_bytes > 0 and managed.steps == []
    del result
    for _ in range(2):
        step(PLAIN, model)
    assert [it.replayed for it in managed.steps] == [False, True]


def test_a_trial_call_whose_result_is_kept_does_not_swallow_a_long_generation(enabled):
    model = mlp()
    expected, managed = step(PLAIN, model), enabled()
    result, count = model(batch()), torch.zeros(())
    assert OffloadSession.get_active() is managed
    for _ in range(51_000):
        count += 1
    assert OffloadSession.get_active() is None
    result.square().mean().backward()
    assert_same(take_gradients(model), expected)


def test_a_backward_pass_that_fails_ends_its_step(enabled):
    model = mlp()
    expected, managed = step(PLAIN, model), enabled()
    loss = loss_of(model)
    loss.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    assert OffloadSession.get_active() is None and managed.steps == []
    assert_same(step(PLAIN, model), expected)
    assert len(managed.steps) == 1


def test_ctrl_c_as_a_step_begins_is_a_keyboard_interrupt(enabled):
    model = mlp()
    expected, managed = step(PLAIN, model), enabled()
    managed._prepare_first_step = _thread.interrupt_main
    with pytest.raises(KeyboardInterrupt):
        loss_of(model)
    del managed._prepare_first_step
    for _ in range(2):
        assert_same(step(PLAIN, model), expected)
    assert moved_bytes(managed.stats()) > 0


def test_a_limit_that_is_too_low_raises_its_own_error(enabled):
    enabled(None, max_memory="20MiB")
    with pytest.raises(ValueError, match="20 MiB"):
        loss_of(mlp())


def test_what_skip_offload_saves_first_stays(enabled):
    model, managed = mlp(), enabled()
    model[1:](ebbtide.skip_offload(model[0])(batch())).sum().backward()
    assert managed.stats().unmovable_bytes["skipped"] >= MIB


def test_a_second_thread_may_train_and_may_end_within_a_step(enabled):
    model = mlp()
    expected, managed, results = step(PLAIN, model), enabled(), []

    def train():
        results.extend(step(PLAIN, model) for _ in range(3))
        results.append(loss_of(model))

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert_same(results[:3], [expected] * 3)
    assert managed.steps[-1].replayed and moved_bytes(managed.steps[-1]) > 0
    assert_same(step(PLAIN, model), expected)
    assert len(managed.steps) == 3


@pytest.mark.parametrize("has_penalty", [False, True])
def test_no_plan_is_made_from_the_half_step_that_a_thread_starts_with(
    enabled, has_penalty
):
    model, managed = mlp(depth=4), enabled(256, strict=True)

    def train():
        for _ in range(3):
            loss = loss_of(model)
            if has_penalty:
                weight = next(model.parameters())
                (slope,) = torch.autograd.grad(loss, weight, create_graph=True)
                loss = loss + loss_of(model) * slope.square().sum()
            loss.backward()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(train).result()
    assert [it.replayed for it in managed.steps] == [False, True]


def test_marked_steps_take_the_place_of_found_ones(enabled):
    model = mlp()
    expected, managed, own = step(PLAIN, model), enabled(), session(12)
    trial = loss_of(model)
    assert_same(step(own, model), expected)
    with own:
        trial = loss_of(model)
    trial.backward()
    assert_same(take_gradients(model), expected)
    assert own.stats().budget_bytes == 12 * MIB and managed.steps == []
    for scope in (managed, PLAIN):
        assert_same(step(scope, model), expected)
    assert len(managed.steps) == 2


def test_a_session_with_no_limit_of_its_own_gets_the_enabled_one(enabled):
    enabled(None, max_memory="64GiB")
    assert OffloadSession().config.max_memory == "64GiB"
    assert OffloadSession(OffloadConfig(max_memory="9GiB")).config.max_memory == "9GiB"
    assert session(8).config.max_memory is None


def test_enabling_again_keeps_the_session_unless_the_settings_differ(enabled):
    first = enabled(8)
    assert ebbtide.enable() is first and ebbtide.enable(first.config) is first
    trial = loss_of(mlp())
    second = enabled(12)
    trial.backward()
    assert first._is_closed and second.stats().budget_bytes == 12 * MIB
    with pytest.raises(TypeError, match="give an OffloadConfig"):
        ebbtide.enable("22GiB")
    assert ebbtide.enable() is second


def test_closing_turns_it_all_off(enabled, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/a::b")
    environment, threads = dict(os.environ), threading.enumerate()
    enabled().close()
    trial = loss_of(mlp())
    assert OffloadSession.get_active() is None
    trial.backward()
    assert (dict(os.environ), threading.enumerate()) == (environment, threads)


def test_a_long_first_step_and_a_long_plan_are_commented_on(
    enabled, monkeypatch, capsys
):
    from ebbtide._run import commentary

    monkeypatch.setattr(commentary, "_FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(commentary, "_POLL_SECONDS", 0.01)
    said = []

    def wait_for(words):
        while words not in "".join(said):
            said.append(capsys.readouterr().err)
            threading.Event().wait(0.01)

    class SlowPlanner:
        def build(self, trace, limits):
            wait_for("planning what to move")
            return ebbtide.OverlapPlanner().build(trace, limits)

    enabled(planner=SlowPlanner())
    loss = loss_of(mlp())
    while "MiB moved" not in "".join(said):
        loss = loss + 0
        said.append(capsys.readouterr().err)
        threading.Event().wait(0.01)
    loss.backward()
    assert "ebbtide: tracing the first step" in "".join(said)
    assert "".join(said).count("a step does not fit in 8 MiB, so tensors now move") == 1
