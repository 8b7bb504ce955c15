"""The tensors that one checkpoint call has discarded, and who gets them back.

PyTorch's hooks do the discarding and the rerun. These go on top, to add autograd's
check for in-place changes, and results that outlast one backward pass.
"""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import CheckpointError, GraphExecGroup

from ._compiling import uncompiled
from ._saved import Saved, follow_save, prepare_to_follow_saves
from ._tensors import (
    Hooks,
    VersionWatch,
    innermost_hooks,
    is_weight,
    modified_in_place,
    next_node,
)


@dataclass(frozen=True, eq=False)
class Session:
    """One entry into ``recompute_session_ctx``."""

    id: Hashable
    retains: bool


class _Entered(threading.local):
    session: Session | None = None


entered = _Entered()
open_sessions: list[Session] = []


class _Slot:
    """What autograd keeps in place of a tensor. Stored results die with it."""

    def __init__(self, frame: "Frame", hooks: Hooks, tensor: torch.Tensor) -> None:
        self._binding = follow_save(tensor)
        pack, self._unpack = hooks
        self._packed = pack(tensor)
        self.frame = frame
        self.watch = VersionWatch(self._binding)
        self.is_stale = False
        self.results: dict[Hashable, Saved] = {}

    def recompute(self) -> torch.Tensor:
        return self._unpack(self._packed)

    def unpack(self) -> torch.Tensor:
        result = self._unpack_result()
        # As in autograd, an op's input is read with whatever data it has been given.
        rebound: torch.Tensor | None = self._binding.rebound()
        if rebound is None:
            return result
        # Hooks may load a weight for each run, and take it away again.
        is_away = (rebound.shape, rebound.device) != (result.shape, result.device)
        return result if is_away and is_weight(rebound) else rebound

    def _unpack_result(self) -> torch.Tensor:
        if self.is_stale or self.watch.has_changed():
            raise modified_in_place("a checkpointed tensor")
        session = self.frame.session_in_force()
        if session is None:
            return self.recompute()
        self.frame.rerun_for(session.id)
        take = self.results.get if session.retains else self.results.pop
        if (result := take(session.id, None)) is None:
            raise CheckpointError(
                f"a tensor of recompute session {session.id!r} has already been "
                "unpacked; give retain_on_unpack=True to every pass but the last"
            )
        return result.unpack()


class Frame:
    """One checkpoint call. It is the user's handle, and keeps no tensor alive."""

    def __init__(self) -> None:
        self.session_ids: set[Hashable] = set()
        self.last_save_at = 0
        self._slots: list[weakref.ref[_Slot]] = []
        self._lock = threading.RLock()

    def forward_hooks(self) -> saved_tensors_hooks:
        """Call it where the innermost hooks are those of PyTorch's checkpoint."""
        prepare_to_follow_saves()
        theirs = innermost_hooks()

        def pack(tensor: torch.Tensor) -> _Slot:
            slot = _Slot(self, theirs, tensor)
            self._slots.append(weakref.ref(slot))
            self.last_save_at = next_node()
            return slot

        return saved_tensors_hooks(uncompiled(pack), uncompiled(_Slot.unpack))

    @contextlib.contextmanager
    def excusing_changes(self) -> Iterator[None]:
        """A rerun repeats the writes that came before a save, which are no error."""
        for slot in self._live_slots():
            slot.is_stale |= slot.watch.has_changed()
        try:
            yield
        finally:
            for slot in self._live_slots():
                slot.watch.accept_changes()

    def session_in_force(self) -> Session | None:
        if entered.session is not None:
            return entered.session
        # This is another thread than the session's, as autograd's are on a GPU.
        sessions = tuple(open_sessions)
        for session in sessions:
            if session.id in self.session_ids:
                return session
        # Joining a retaining session by mistake costs no more than memory.
        return sessions[0] if len(sessions) == 1 and sessions[0].retains else None

    def refuse_rivals_of(self, session_id: Hashable) -> None:
        for rival in tuple(open_sessions):
            if rival.id != session_id and rival.id in self.session_ids:
                raise CheckpointError(
                    f"recompute sessions {rival.id!r} and {session_id!r} use the same "
                    "checkpoint at the same time; leave one before entering the other"
                )

    def rerun_for(self, session_id: Hashable) -> None:
        with self._lock:
            if session_id in self.session_ids:
                return
            self.refuse_rivals_of(session_id)
            slots = self._live_slots()
            with _one_rerun():
                results = [slot.recompute() for slot in slots]
            for slot, result in zip(slots, results, strict=True):
                slot.results[session_id] = Saved(result)
            self.session_ids.add(session_id)
            _frames_with_results.add(self)

    def clear(self, session_id: Hashable) -> None:
        with self._lock:
            self.session_ids.discard(session_id)
            for slot in self._live_slots():
                slot.results.pop(session_id, None)

    def _live_slots(self) -> list[_Slot]:
        return [slot for weak in self._slots if (slot := weak()) is not None]


_frames_with_results: weakref.WeakSet[Frame] = weakref.WeakSet()


def frames_of(session_id: Hashable) -> list[Frame]:
    # Copied in one step, since another thread may be adding to it.
    frames = (weak() for weak in tuple(_frames_with_results.data))  # type: ignore[attr-defined]
    return [frame for frame in frames if frame and session_id in frame.session_ids]


@contextlib.contextmanager
def _one_rerun() -> Iterator[None]:
    """Within a group, all unpacks share a rerun. Its own context would not nest."""
    outer = torch._C._get_graph_exec_group()
    torch._C._set_graph_exec_group(GraphExecGroup())
    try:
        yield
    finally:
        torch._C._set_graph_exec_group(outer)
