"""Host memory under a cap, for the user's own buffers and for swaps."""

import numbers
import threading
from dataclasses import dataclass
from typing import Protocol

import torch

from .. import _native
from ._saved import Swapper
from ._slab import Slab

_SMALLEST_SLAB = 16 * 2**20
_FEWEST_SLABS = 16
_LARGEST_CAP = 2**63


class _Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


@dataclass(eq=False)
class _Block:
    slab: Slab
    start: int
    # Its own, so that a view of an earlier loan of the same bytes is told apart.
    storage: torch.UntypedStorage

    def free(self) -> None:
        self.slab.free(self.start, self.start + self.storage.nbytes())


class PinnedMemoryPool:
    """Lends blocks of host memory, pinned if there is a GPU. It is thread-safe.

    As a ``cpu_pool``, it also caps and counts the space of swaps outside a session.

    Args:
        max_host_bytes: The most that it allocates.
        align_limit: The largest slab. A larger request gets one of its own.
    """

    def __init__(self, max_host_bytes: int, align_limit: int = 2 * 1024**3) -> None:
        self._max_host_bytes = _positive("max_host_bytes", max_host_bytes)
        self._align_limit = _positive("align_limit", align_limit)
        self._allowance = _native.Allowance(min(self._max_host_bytes, _LARGEST_CAP))
        self._swapper = Swapper(self._allowance)
        self._lock = threading.Lock()
        self._slabs: list[Slab] = []
        self._lent: dict[int, _Block] = {}
        self._pending: dict[_Block, _Event] = {}

    @property
    def max_host_bytes(self) -> int:
        return self._max_host_bytes

    @property
    def align_limit(self) -> int:
        return self._align_limit

    @property
    def total_allocated(self) -> int:
        """The size of all slabs, lent or free, and of the space reserved for swaps."""
        return self._allowance.charged()

    def acquire(self, size: int) -> torch.Tensor:
        """Lend ``size`` elements of ``uint8``, if need be after a pending block."""
        size = _positive("size", size)
        while True:
            with self._lock:
                if block := self._find_room(size):
                    self._lent[block.storage._cdata] = block
                    lent = torch.empty(0, dtype=torch.uint8, device="cpu")
                    return lent.set_(block.storage)
                if not self._pending or size > self._max_host_bytes:
                    raise RuntimeError(
                        f"the pool has no room for {size} more bytes under its cap of "
                        f"{self._max_host_bytes}; release blocks, or raise the cap"
                    )
                oldest, event = next(iter(self._pending.items()))
            event.synchronize()
            with self._lock:
                if self._pending.pop(oldest, None) is not None:
                    oldest.free()

    def release(self, tensor: torch.Tensor, event: _Event | None = None) -> None:
        """Take back a block, given any view of it, to be reused after ``event``."""
        is_dense = isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided
        with self._lock:
            key = tensor.untyped_storage()._cdata if is_dense else 0
            if (block := self._lent.pop(key, None)) is None:
                raise ValueError(
                    "this tensor is not on loan from the pool: it is foreign, or has "
                    "already been released"
                )
            if event is None:
                block.free()
            else:
                self._pending[block] = event

    def reset_after_device_restart(self) -> None:
        """Free the pending blocks without asking their events, which are void."""
        with self._lock:
            while self._pending:
                self._pending.popitem()[0].free()

    def __deepcopy__(self, _memo: object) -> "PinnedMemoryPool":
        """A copy of a model shares the host with the original, and so the cap."""
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return PinnedMemoryPool, (self._max_host_bytes, self._align_limit)

    def _find_room(self, size: int) -> _Block | None:
        for block in [it for it, event in self._pending.items() if event.query()]:
            del self._pending[block]
            block.free()
        return self._carve(size) or (self._carve(size) if self._grow(size) else None)

    def _carve(self, size: int) -> _Block | None:
        for slab in self._slabs:
            if (start := slab.carve(size)) is not None:
                return _Block(slab, start, slab.storage[start : start + size])
        return None

    def _grow(self, size: int) -> bool:
        if self._room() < size <= self._max_host_bytes:
            self._return_idle_space()
        # A slab that is much of the cap would keep out a larger block that comes next.
        smallest = min(_SMALLEST_SLAB, self._max_host_bytes // _FEWEST_SLABS)
        wanted = max(smallest, self.total_allocated // 2)
        # Blocks come in runs of one size, so a multiple of this one leaves no tail.
        slab_size = max(min(wanted, self._align_limit, self._room()) // size, 1) * size
        if slab_size > self._room() or not self._allowance.charge(slab_size):
            return False
        try:
            self._slabs.append(Slab(slab_size))
        except BaseException:
            self._allowance.refund(slab_size)
            raise
        return True

    def _room(self) -> int:
        return min(self._max_host_bytes, _LARGEST_CAP) - self.total_allocated

    def _return_idle_space(self) -> None:
        self._return_empty_slabs()
        if self._swapper.is_open:
            self._swapper.native.trim()

    def _return_empty_slabs(self) -> None:
        for slab in [slab for slab in self._slabs if slab.is_empty]:
            self._slabs.remove(slab)
            self._allowance.refund(slab.size)

    def _for_swaps(self) -> Swapper:
        with self._lock:
            if self._room() < self.total_allocated:
                self._return_empty_slabs()
        return self._swapper


def _positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value <= 0:
        raise ValueError(f"{name} is {value!r}; give a positive whole number of bytes")
    return int(value)


def swapper_for(cpu_pool: PinnedMemoryPool | None) -> Swapper:
    if cpu_pool is None:
        return Swapper()
    if not isinstance(cpu_pool, PinnedMemoryPool):
        raise TypeError(f"cpu_pool is {cpu_pool!r}; give a PinnedMemoryPool or None")
    return cpu_pool._for_swaps()
