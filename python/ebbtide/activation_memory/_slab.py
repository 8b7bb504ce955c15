"""A stretch of host memory, pinned if there is a GPU, and the gaps in it."""

import bisect
import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch

_LARGEST_ALIGNMENT = 256
# Every GPU may use the memory, and not only the current one.
_PORTABLE = 1


class _Pages(mmap.mmap):
    """Whatever views them keeps them mapped, and so pinned."""

    unpin: Callable[[], object] | None = None

    def __del__(self) -> None:
        if self.unpin is not None:
            self.unpin()


def _allocate(size: int) -> torch.UntypedStorage:
    """PyTorch's pinned allocator would round up to a power of two, past the cap."""
    complaint = f"cannot get {size} bytes of host memory for the pool"
    try:
        pages = _Pages(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise RuntimeError(f"{complaint} ({error}); ask for less") from None
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    if torch.cuda.is_available():
        runtime: Any = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if code := int(runtime.cudaHostRegister(storage.data_ptr(), size, _PORTABLE)):
            raise RuntimeError(f"{complaint} (CUDA error {code}); ask for less")
        pages.unpin = functools.partial(runtime.cudaHostUnregister, storage.data_ptr())
    return storage


class Slab:
    def __init__(self, size: int) -> None:
        self.storage = _allocate(size)
        self.size = size
        self._gaps = [(0, size)]

    @property
    def is_empty(self) -> bool:
        return self._gaps == [(0, self.size)]

    def carve(self, size: int) -> int | None:
        # Enough for any dtype that divides the size, and equal blocks leave no gaps.
        alignment = min(size & -size, _LARGEST_ALIGNMENT)
        for index, (first, end) in enumerate(self._gaps):
            start = first + -first % alignment
            if start + size <= end:
                rest = (first, start), (start + size, end)
                self._gaps[index : index + 1] = [gap for gap in rest if gap[0] < gap[1]]
                return start
        return None

    def free(self, start: int, end: int) -> None:
        gaps = self._gaps
        index = bisect.bisect(gaps, (start, end))
        if index < len(gaps) and gaps[index][0] == end:
            end = gaps.pop(index)[1]
        if index > 0 and gaps[index - 1][1] == start:
            index -= 1
            start = gaps.pop(index)[0]
        gaps.insert(index, (start, end))
