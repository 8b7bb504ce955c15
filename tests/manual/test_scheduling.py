import contextlib
import json
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT, assert_same, take_gradients

from ebbtide.activation_memory import (
    CheckpointError,
    checkpoint,
    checkpoint_wrapper,
    clear_recompute_session,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)

from .programs import blocks, leaf, lifetime


@pytest.fixture(autouse=True)
def no_results_left():
    yield
    clear_recompute_session("a")
    clear_recompute_session("b")


def on_another_thread(work):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(work).result()


class Stage:
    """A forward pass, and the gradients that plain autograd gives for it."""

    def __init__(self, call=lambda model, x: model(x), **options):
        plain, self.x = blocks(depth=2), leaf()
        self.model = blocks(lambda block: checkpoint_wrapper(block, **options), depth=2)
        torch.manual_seed(1)
        self.expected = torch.autograd.grad(plain(self.x).sum(), self.leaves(plain))
        torch.manual_seed(1)
        with recompute_handle_collector_ctx() as self.handles:
            self.loss = call(self.model, self.x).sum()

    def leaves(self, model):
        return [self.x, *model.parameters()]

    def rerun(self, session_id):
        for handle in self.handles:
            recompute_handle(handle, session_id)

    def gradients(self):
        return torch.autograd.grad(
            self.loss, self.leaves(self.model), retain_graph=True
        )

    @property
    def calls(self):
        return [block.calls for block in self.model]


@pytest.mark.parametrize("call", [lambda work: work(), on_another_thread])
def test_a_handle_reruns_now_and_once_and_backward_uses_that(call):
    stage = Stage()
    stage.rerun("a")
    stage.rerun("a")
    assert stage.calls == [2, 2]
    with recompute_session_ctx("a") as session_id:
        assert_same(call(stage.gradients), stage.expected)
    assert (session_id, stage.calls) == ("a", [2, 2])


@pytest.mark.parametrize("is_early", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"swap_inputs": True}, {"policy_fn": lambda _, op, *a, **k: "mm" in str(op)}],
)
def test_input_and_weight_passes_share_one_rerun(is_early, options):
    stage = Stage(**options)
    if is_early:
        stage.rerun("a")
    with recompute_session_ctx("a", retain_on_unpack=True):
        of_input = on_another_thread(
            lambda: torch.autograd.grad(stage.loss, stage.x, retain_graph=True)
        )
    with recompute_session_ctx("a"):
        stage.loss.backward(inputs=list(stage.model.parameters()))
    assert_same((*of_input, *take_gradients(stage.model)), stage.expected)
    assert stage.calls == [2, 2]


def test_nested_checkpoints_give_handles_in_entry_order():
    stage = Stage(checkpoint)
    assert len(stage.handles) == 3
    recompute_handle(stage.handles[0], "a")
    assert stage.calls == [2, 1]
    stage.rerun("a")
    with recompute_session_ctx("a"):
        assert_same(stage.gradients(), stage.expected)
    assert stage.calls == [3, 2]


def test_failed_and_gradient_free_calls_give_no_handle():
    with recompute_handle_collector_ctx() as handles:
        with torch.no_grad():
            checkpoint(torch.sin, leaf())
        with contextlib.suppress(ZeroDivisionError):
            checkpoint(lambda x: 1 / 0, leaf())
        checkpoint(lambda x: checkpoint(torch.sin, x).sin(), leaf()).sum().backward()
    assert len(handles) == 2


def test_clearing_frees_the_results_and_backward_then_reruns():
    alive = []

    def function(x):
        hidden = x * 2
        alive.append(lifetime(hidden))
        return hidden.sin()

    with recompute_handle_collector_ctx() as handles:
        loss = checkpoint(function, leaf()).sum()
    recompute_handle(handles[0], "a")
    assert alive[1]()
    clear_recompute_session("a")
    clear_recompute_session("a")
    assert not alive[1]()
    loss.backward()
    assert len(alive) == 3


def test_each_id_has_its_own_results():
    stage = Stage()
    stage.rerun("a")
    stage.rerun("b")
    for session_id in "ab":
        with recompute_session_ctx(session_id):
            assert_same(stage.gradients(), stage.expected)
    assert stage.calls == [3, 3]


def test_a_second_pass_without_retention_raises():
    stage = Stage()
    with recompute_session_ctx("a"):
        stage.gradients()
        with pytest.raises(CheckpointError, match="already been unpacked"):
            stage.gradients()


@pytest.mark.parametrize("session_id", [None, []])
def test_bad_ids_are_refused(session_id):
    with pytest.raises(ValueError, match="session_id"):
        Stage().rerun(session_id)
    with (
        pytest.raises(ValueError, match="session_id"),
        recompute_session_ctx(session_id),
    ):
        pass
    with pytest.raises(ValueError, match="session_id"):
        clear_recompute_session(session_id)


def test_bad_handles_and_flags_are_refused():
    with pytest.raises(ValueError, match="handle"):
        recompute_handle(object(), "a")
    with pytest.raises(ValueError, match="retain"), recompute_session_ctx("a", 1):
        pass


def enter(session_id):
    with recompute_session_ctx(session_id):
        pass


@pytest.mark.parametrize(
    ("retains", "misuse", "complaint"),
    [
        (True, lambda _: enter("b"), "nest"),
        (True, lambda _: on_another_thread(lambda: enter("b")), "same time"),
        (True, lambda _: checkpoint(torch.sin, leaf()), "cannot start"),
        (True, lambda stage: stage.rerun("b"), "inside recompute session"),
        (False, lambda stage: stage.rerun("a"), "inside recompute session"),
    ],
)
def test_misuse_inside_a_session_raises(retains, misuse, complaint):
    stage = Stage()
    stage.rerun("b")
    with recompute_session_ctx("a", retain_on_unpack=True):
        stage.rerun("a")
    with recompute_session_ctx("a", retains):
        with pytest.raises(CheckpointError, match=complaint):
            misuse(stage)
        assert_same(stage.gradients(), stage.expected)


def test_the_pipeline_example_reruns_once_and_only_in_bubbles(capsys):
    runpy.run_path(ROOT / "examples/pipeline_recompute.py", run_name="__main__")
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {
        "same_gradients": True,
        "layer_calls": {"forward": 24, "rerun": 24},
    }
