"""``group_swap``: gathers small storages into one, which then moves as any other."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .. import _native
from ._saved import Saved, Swapper, unpack_hold
from ._tensors import modified_in_place, storage_key, unseen

_BATCH_BYTES = 32 * 2**20
# No allocator aligns more, and a kernel's bits may depend on its operands' alignment.
_ALIGNMENT = 512


@dataclass(frozen=True)
class _Offer:
    """What a batch needs to know of a saved tensor, which it must not keep alive."""

    storage_key: int | None
    swapper: Swapper
    dtype: torch.dtype
    device: torch.device
    storage_bytes: int
    is_whole: bool
    is_odd: bool


class _Storage:
    """The saves of one storage. They all move into a batch, or none does."""

    def __init__(self, offers: dict[Saved, _Offer]) -> None:
        self.saves = list(offers)
        first = offers[self.saves[0]]
        self.swapper, self.dtype, self.device = first.swapper, first.dtype, first.device
        self.bytes = first.storage_bytes
        self.padded_bytes = -(-self.bytes // _ALIGNMENT) * _ALIGNMENT
        self._is_eligible = any(it.is_whole for it in offers.values()) and not any(
            it.is_odd or it.dtype is not self.dtype for it in offers.values()
        )

    @property
    def holds(self) -> list[_native.Swapped]:
        return [saved.hold for saved in self.saves if saved.hold is not None]

    def is_ready(self) -> bool:
        return self._is_eligible and self.holds[0].is_shared_only_by(len(self.saves))


class Batcher:
    """Keeps small saves back until there are enough of them, or the region ends."""

    def __init__(self, group: _native.SwapGroup | None) -> None:
        self._group = group
        # Weak, so that a save which is dropped meanwhile neither stays nor moves.
        self._waiting = weakref.WeakKeyDictionary[Saved, _Offer]()
        # A save for each counted storage. Once that dies, its key may be another's.
        self._counted = weakref.WeakValueDictionary[int | None, Saved]()
        self._new_bytes = 0

    def offer(self, saved: Saved, tensor: torch.Tensor, swapper: Swapper) -> bool:
        """Say whether it takes the save, which has just been handed over."""
        size = tensor.untyped_storage().nbytes()
        if size >= _BATCH_BYTES:
            return False
        if self._new_bytes >= _BATCH_BYTES:
            self._send_batches()
        if (key := storage_key(tensor)) not in self._counted:
            self._counted[key] = saved
            self._new_bytes += size
        is_whole = tensor.is_contiguous() and tensor.nbytes == size
        is_odd = tensor.is_conj() or tensor.is_neg()
        self._waiting[saved] = _Offer(
            key, swapper, tensor.dtype, tensor.device, size, is_whole, is_odd
        )
        return True

    def flush(self) -> None:
        """Send the batches, and let whatever is left move on its own."""
        self._send_batches()
        for storage in self._take(lambda _: True):
            self._send_alone(storage)

    def _take(self, is_wanted: Callable[[_Storage], bool]) -> list[_Storage]:
        offers: dict[int | None, dict[Saved, _Offer]] = {}
        for saved, offer in self._waiting.items():
            offers.setdefault(offer.storage_key, {})[saved] = offer
        taken = list(filter(is_wanted, map(_Storage, offers.values())))
        for storage in taken:
            for saved in storage.saves:
                del self._waiting[saved]
        return taken

    def _send_batches(self) -> None:
        self._counted.clear()
        self._new_bytes = 0
        batches: dict[object, list[_Storage]] = {}
        for storage in self._take(_Storage.is_ready):
            kind = storage.swapper.allowance, storage.dtype, storage.device
            batch = batches.setdefault(kind, [])
            if sum(it.padded_bytes for it in (*batch, storage)) > _BATCH_BYTES:
                self._send(batch)
                batch.clear()
            batch.append(storage)
        for batch in batches.values():
            self._send(batch)

    def _send_alone(self, storage: _Storage) -> None:
        for hold in storage.holds:
            hold.schedule(self._group)

    def _send(self, batch: list[_Storage]) -> None:
        views = _unpack_all(batch) if len(batch) > 1 else None
        if views is None:
            for storage in batch:
                self._send_alone(storage)
            return
        hold, starts = _gather(batch, views)
        for storage, its_views, start in zip(batch, views, starts, strict=True):
            part = _Part(hold, start * storage.dtype.itemsize, storage.bytes)
            for saved, view in zip(storage.saves, its_views, strict=True):
                layout = view.size(), view.stride(), int(view.storage_offset())
                saved.substitute = functools.partial(part.view, *layout)
                saved.hold = None
        hold.schedule(self._group)


def _unpack_all(batch: list[_Storage]) -> list[list[torch.Tensor]] | None:
    try:
        return [[unpack_hold(hold) for hold in storage.holds] for storage in batch]
    except RuntimeError:
        # One has been changed since it was saved. Backward will say so, if it needs it.
        return None


def _gather(
    batch: list[_Storage], views: list[list[torch.Tensor]]
) -> tuple[_native.Swapped, list[int]]:
    element = batch[0].dtype.itemsize
    starts, end = [], 0
    for storage in batch:
        starts.append(end)
        end += storage.padded_bytes // element
    with unseen():
        gathered = views[0][0].new_empty(end)
        for storage, (view, *_), start in zip(batch, views, starts, strict=True):
            length = storage.bytes // element
            gathered[start : start + length] = view.as_strided((length,), (1,), 0)
            if view.is_cuda:
                view.record_stream(torch.cuda.current_stream(view.device))
    hold = batch[0].swapper.native.hold(gathered, is_input=False)
    assert hold is not None
    return hold, starts


class _Part:
    """Stands for one storage in a batch, with a version counter of its own."""

    def __init__(self, batch: _native.Swapped, start: int, size: int) -> None:
        self._batch = batch
        self._bytes = slice(start, start + size)
        self._loaded: torch.Tensor | None = None

    def view(
        self, size: torch.Size, stride: tuple[int, ...], offset: int
    ) -> torch.Tensor:
        with (
            unseen(),
            torch._C._SetExcludeDispatchKeyGuard(
                torch._C.DispatchKey.ADInplaceOrView, False
            ),
        ):
            if self._loaded is None:
                # A storage of its own, so that offsets are what they were.
                whole = unpack_hold(self._batch)
                part = whole.untyped_storage()[self._bytes]
                self._loaded = whole.new_empty(0).set_(part).data
            if self._loaded._version != 0:
                raise modified_in_place("a swapped tensor")
            return self._loaded.as_strided(size, stride, offset).detach()
