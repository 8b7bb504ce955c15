"""Puts a session's steps around the forward and backward passes of any loop.

A step begins as autograd first saves a large tensor, or else with the backward pass.
It ends once its graph is spent, or at an optimizer's step. `shim/finding.cpp` reports
those moments. A step in the wrong place costs time, and never changes a result.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _shim
from .._gpus import count_gpus
from .._native import Session
from .._session import OffloadSession

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Mode(enum.IntEnum):
    OFF = 0
    LOOKING = 1
    IN_STEP = 2


def never_compiled(function: _Function) -> _Function:
    """Torch's compiler would take it for a part of whichever function is running."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    strategy = frames._FrameExecStrategy(skip, skip)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


class _FoundStep:
    def __init__(self, session: OffloadSession) -> None:
        self.session = session
        self.has_backward = False
        self.lacks_its_start = False
        # It runs if the step's thread ends first.
        self.ending: weakref.finalize[..., Any] | None = None

    def is_open(self) -> bool:
        return OffloadSession.get_active() is self.session


class _Thread(threading.local):
    step: _FoundStep | None = None
    # The program marked the last step itself, and a backward pass may come after that.
    is_marked = False
    # Other threads often call models, and would keep the one that trains from its turn.
    may_train = False
    # The latest forward pass could not begin a step, so what follows is half of one.
    has_missed_forward = False
    # One that could not be raised where it came up, as after an op on a second thread.
    error: Exception | None = None


class StepFinder:
    """There is one for the process. One thread at a time is in a step that it found."""

    def __init__(self) -> None:
        self._session: OffloadSession | None = None
        # It goes on holding the GPUs, while steps run on the CPU only for want of one.
        self._spare: OffloadSession | None = None
        self._has_told_of_threads = False
        self._thread = _Thread()
        self.forget_other_threads()
        shim = _shim.open_library()
        self._set_finding, self._is_at_top = (
            shim.ebbtide_set_finding,
            shim.ebbtide_is_at_top,
        )
        self._set_finding.argtypes = [ctypes.c_int]
        self._set_smallest_save = shim.ebbtide_set_smallest_save
        self._set_smallest_save.argtypes = [ctypes.c_uint64]
        self._set_smallest_save.restype = None
        self._set_finding.restype, self._is_at_top.restype = None, ctypes.c_bool
        find = shim.ebbtide_find_steps
        find.argtypes, find.restype = [ctypes.py_object] * 3, ctypes.c_char_p
        if error := find(self, torch._C._FunctionBase, torch._C._ImperativeEngine):
            raise RuntimeError(error.decode(errors="replace"))
        hook: Any = register_optimizer_step_pre_hook(_end_step)
        # The report's own hook must find the step over.
        hook.hooks_dict_ref().move_to_end(hook.id, last=False)
        register_module_parameter_registration_hook(_on_new_weight)
        _end_steps_before_captures()

    def forget_other_threads(self) -> None:
        self._turns = threading.Lock()
        self._running: weakref.WeakSet[_FoundStep] = weakref.WeakSet()
        self._marked: weakref.WeakSet[OffloadSession] = weakref.WeakSet()

    def serve(self, session: OffloadSession | None) -> None:
        self._session, self._spare, self._thread.may_train = session, None, True
        self._thread.has_missed_forward = False
        if session:
            self._set_smallest_save(session.config.min_storage_bytes)
        if self._thread.step is None:
            self._set_finding(_Mode.LOOKING)

    def is_serving(self) -> bool:
        return self._session is not None

    def give_way_to(self, session: OffloadSession) -> None:
        """The program is about to mark a step itself."""
        self.end_step()
        self._thread.is_marked = True
        self._marked.add(session)

    def has_left(self, session: OffloadSession) -> None:
        self._marked.discard(session)

    def begin_step(self) -> None:
        if (
            not torch.compiler.is_compiling()
            and torch.is_grad_enabled()
            and self._is_at_top()
        ):
            self._begin_forward(_has_tensors_on_a_gpu())

    def note_new_weight(self) -> None:
        """Weights that a step makes cannot be paged, nor can an unwatched GPU's."""
        if self._session and self._is_at_top():
            self.end_step()
            (self._spare or self._session)._native.expect_growth()

    @never_compiled
    def end_step(self) -> None:
        if self._thread.step and self._is_at_top():
            self._end()

    def end_step_before_fork(self) -> None:
        """A child would be in it for ever."""
        try:
            self.end_step()
        except Exception as error:
            self._thread.error = error

    # The shim calls these five.

    @never_compiled
    def forward_begins(self, is_on_gpu: int) -> None:
        self._within_op(self._end)
        self._within_op(lambda: self._begin_forward(bool(is_on_gpu)))

    @never_compiled
    def went_idle(self, _: int) -> None:
        self._within_op(self._end)

    @never_compiled
    def backward_begins(self, accumulates: int) -> None:
        error, self._thread.error = self._thread.error, None
        if error:
            raise error
        if not self._thread.step:
            self._thread.may_train = True
            self._set_finding(_Mode.LOOKING)
        is_late = self._thread.has_missed_forward
        self._thread.has_missed_forward = False
        # Programs call `autograd.grad` thousands of times, as for a Jacobian.
        if (accumulates or is_late) and not self._thread.is_marked:
            self._begin_unless_in_step()
        if step := self._thread.step:
            step.has_backward = True
            step.lacks_its_start |= is_late

    @never_compiled
    def backward_failed(self, _: int) -> None:
        self._end(has_failed=True)

    @never_compiled
    def graph_is_spent(self, _: int) -> None:
        self._end()

    def _within_op(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if _is_on_main_thread():
                raise
            self._thread.error = self._thread.error or error

    def _begin_forward(self, is_on_gpu: bool) -> None:
        session, self._thread.has_missed_forward = self._session, True
        if not (session and (self._thread.may_train or _is_on_main_thread())):
            self._set_finding(_Mode.OFF)
            return
        if is_on_gpu and self._spare and not self._running:
            # What ran on the CPU was only a trial, as in a notebook.
            spare, self._spare = self._spare, None
            session._start_over_as(spare)
        # A model is often called once before it goes to its GPU.
        if is_on_gpu or not _has_yet_to_choose_a_device(session):
            self._begin_unless_in_step()
        self._thread.has_missed_forward = OffloadSession.get_active() is None

    def _begin_unless_in_step(self) -> None:
        if OffloadSession.get_active() is not None:
            return
        # If no step begins here, the next try is at a backward pass.
        self._thread.step = None
        self._set_finding(_Mode.OFF)
        session = self._session
        if session is None or _is_capturing_a_graph():
            return
        if not (step := self._take_turn(session)):
            return
        if _has_yet_to_choose_a_device(session) and not _has_tensors_on_a_gpu():
            self._spare = OffloadSession._unopened(session.config)
            self._spare._open()
        self._thread.step, self._thread.is_marked = step, False
        step.ending = weakref.finalize(step, _abandon_on, threading.get_ident())
        self._set_finding(_Mode.IN_STEP)
        try:
            session._begin_found_step()
        except BaseException:
            self._forget(step, _Mode.OFF)
            raise

    def _take_turn(self, session: OffloadSession) -> _FoundStep | None:
        with self._turns:
            if not self._running:
                if self._marked:
                    return None
                self._running.add(step := _FoundStep(session))
                return step
        self._tell_of_threads(session)
        return None

    def _end(self, has_failed: bool = False) -> None:
        if not (step := self._thread.step):
            return
        # A plan from half a step would fit no other, which is an error under `strict`.
        is_complete = step.has_backward and not (step.lacks_its_start or has_failed)
        try:
            if step.is_open():
                step.session.__exit__(None if is_complete else Exception, None, None)
        finally:
            if not step.is_open():
                self._forget(step, _Mode.LOOKING)

    def _forget(self, step: _FoundStep, mode: _Mode) -> None:
        if step.ending:
            step.ending.detach()
        self._running.discard(step)
        self._thread.step = None
        self._set_finding(mode)

    def _tell_of_threads(self, session: OffloadSession) -> None:
        message = (
            f"thread {threading.current_thread().name!r} trains while another is in a "
            "step, so its activations are not managed; train on one thread at a time, "
            "and call models under torch.no_grad() on the others"
        )
        if session.config.strict:
            raise RuntimeError(message)
        if not self._has_told_of_threads:
            self._has_told_of_threads = True
            session._warn(message)


@functools.cache
def finder() -> StepFinder:
    return StepFinder()


@never_compiled
def _end_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        finder().end_step()


@never_compiled
def _on_new_weight(*_: object) -> None:
    if not torch.compiler.is_compiling():
        finder().note_new_weight()


def _end_steps_before_captures() -> None:
    """A save that may move cannot be captured, and warm-up calls leave a step open."""
    graphs: Any = torch.cuda.CUDAGraph
    begin = graphs.capture_begin

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        _end_step()
        return begin(*args, **kwargs)

    graphs.capture_begin = capture_begin


def _is_on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _abandon_on(thread: int) -> None:
    if threading.get_ident() == thread:
        Session.abandon()


def _has_yet_to_choose_a_device(session: OffloadSession) -> bool:
    is_open = session.config.device is None and not session._has_started
    return is_open and count_gpus() > 0


def _has_tensors_on_a_gpu() -> bool:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    return any(map(torch.cuda.memory_allocated, gpus))


def _is_capturing_a_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]
