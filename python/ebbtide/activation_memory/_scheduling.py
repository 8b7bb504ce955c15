"""Lets a pipeline schedule decide when a rerun happens, and who shares it."""

import contextlib
import threading
from collections.abc import Hashable, Iterator

from torch.utils.checkpoint import CheckpointError

from ._frame import Frame, Session, entered, frames_of, open_sessions
from ._runs import is_forward_pass


class _Collecting(threading.local):
    handles: list[object] | None = None


_collecting = _Collecting()
_entering = threading.Lock()


@contextlib.contextmanager
def recompute_handle_collector_ctx() -> Iterator[list[object]]:
    """Yield a list that gains a handle for each checkpoint call, in order of entry."""
    outer = _collecting.handles
    _collecting.handles = handles = list[object]()
    try:
        yield handles
    finally:
        _collecting.handles = outer


@contextlib.contextmanager
def announcing(frame: Frame) -> Iterator[None]:
    """Surrounds the forward run of a checkpoint."""
    # A rerun calls its nested checkpoints again, and those are no new calls.
    is_new = is_forward_pass()
    if is_new and entered.session is not None:
        raise CheckpointError(
            f"a checkpoint cannot start inside recompute session "
            f"{entered.session.id!r}; run the forward pass before entering it"
        )
    handles = _collecting.handles if is_new else None
    if handles is not None:
        handles.append(frame)
    try:
        yield
    except BaseException:
        if handles and frame in handles:
            handles.remove(frame)
        raise


def recompute_handle(handle: object, session_id: Hashable) -> None:
    """Rerun a checkpoint now, once for each id, and store the results under that id."""
    if not isinstance(handle, Frame):
        raise ValueError(
            f"handle is {handle!r}; give one from recompute_handle_collector_ctx"
        )
    _check_id(session_id)
    outer = entered.session
    if outer is not None and (outer.id != session_id or not outer.retains):
        raise CheckpointError(
            f"recompute_handle for {session_id!r} was called inside recompute session "
            f"{outer.id!r}; call it outside, or in one that has the same id and "
            "retain_on_unpack=True"
        )
    # A nested checkpoint's inputs come from its parent's rerun, which must be kept.
    entered.session = Session(session_id, retains=True)
    try:
        handle.rerun_for(session_id)
    finally:
        entered.session = outer


@contextlib.contextmanager
def recompute_session_ctx(
    session_id: Hashable, retain_on_unpack: bool = False
) -> Iterator[Hashable]:
    """Make backward, on any thread, use the results that are stored under the id.

    A checkpoint that has none yet is rerun when backward reaches it. With
    ``retain_on_unpack`` the results stay, for another pass to share.
    """
    _check_id(session_id)
    if not isinstance(retain_on_unpack, bool):
        raise ValueError(
            f"retain_on_unpack is {retain_on_unpack!r}; give True or False"
        )
    if entered.session is not None:
        raise CheckpointError(
            f"recompute sessions cannot nest; leave {entered.session.id!r} first"
        )
    session = Session(session_id, retain_on_unpack)
    with _entering:
        for frame in frames_of(session_id):
            frame.refuse_rivals_of(session_id)
        open_sessions.append(session)
    entered.session = session
    try:
        yield session_id
    finally:
        entered.session = None
        open_sessions.remove(session)


def clear_recompute_session(session_id: Hashable) -> None:
    """Free whatever is stored under the id. A later backward pass reruns as usual."""
    _check_id(session_id)
    for frame in frames_of(session_id):
        frame.clear(session_id)


def _check_id(session_id: object) -> None:
    with contextlib.suppress(TypeError):
        hash(session_id)
        if session_id is not None:
            return
    raise ValueError(
        f"session_id is {session_id!r}; give a hashable value other than None, "
        "such as (stage, microbatch)"
    )
