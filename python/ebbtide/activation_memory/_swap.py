"""Moves what a region saves off the device."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks

from ._compiling import is_compiling, refuse, uncompiled
from ._groups import Destination
from ._marks import find_mark
from ._policy import CheckpointPolicy, as_policy
from ._pool import PinnedMemoryPool, swapper_for
from ._saved import Saved, base_check_fn, follow_save, prepare_to_follow_saves

_Result = TypeVar("_Result")
TensorPolicy = Callable[[torch.Tensor], object]


class AsyncSaveOnCpu(saved_tensors_hooks):
    """The context that ``async_save_on_cpu`` returns."""

    _waits = True

    def __init__(
        self,
        policy_fn: TensorPolicy | None = None,
        group_swap: bool = False,
        cpu_pool: PinnedMemoryPool | None = None,
    ) -> None:
        if is_compiling():
            refuse("async_save_on_cpu")
        self._destination = Destination(swapper_for(cpu_pool), group_swap)
        pack = functools.partial(_pack, policy_fn, self._destination)
        super().__init__(uncompiled(pack), uncompiled(Saved.unpack))

    def __enter__(self) -> None:
        prepare_to_follow_saves()
        self._destination.begin_region()
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._destination.end_region(self._waits)


class InputSwap(AsyncSaveOnCpu):
    """For a checkpoint's inputs, which the caller holds until the region has ended."""

    _waits = False


def _pack(
    policy_fn: TensorPolicy | None, destination: Destination, tensor: torch.Tensor
) -> Saved:
    binding, mark = follow_save(tensor), find_mark(tensor)
    # A mark lasts as long as its tensor, which must therefore be free to die.
    saved = Saved(tensor, binding, keeps_identity=mark is None)
    if not base_check_fn(tensor):
        return saved
    if policy_fn is None or _says_swap(policy_fn(tensor)):
        destination.take(saved)
    elif mark is not None:
        # A storage moves only if one pool has all its saves.
        is_same_pool = (
            mark.destination.swapper.allowance is destination.swapper.allowance
        )
        (destination if is_same_pool else mark.destination).take(saved)
    return saved


def _says_swap(answer: object) -> bool:
    policy = as_policy(answer)
    if policy not in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_SWAP):
        raise RuntimeError(
            f"the swap policy returned {answer!r}, which is invalid; return "
            "CheckpointPolicy.MUST_SAVE or CheckpointPolicy.MUST_SWAP"
        )
    return policy is CheckpointPolicy.MUST_SWAP


def async_save_on_cpu(
    policy_fn: TensorPolicy | None = None,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
) -> AsyncSaveOnCpu:
    """A context whose saved tensors leave a GPU for pinned memory, and RAM for a disk.

    Each leaves once the program has let go of it, or when its linked layer says. An
    ``OffloadSession`` moves them singly and under its own cap, whatever the last two
    arguments say.

    Args:
        policy_fn: Returns ``MUST_SWAP`` or ``MUST_SAVE`` for each eligible tensor.
        group_swap: Gather small tensors into transfers of up to 32 MiB.
        cpu_pool: Caps and counts the host space that the tensors take.
    """
    return AsyncSaveOnCpu(policy_fn, group_swap, cpu_pool)


def swap(
    function: Callable[..., _Result],
    *args: Any,
    policy_fn: TensorPolicy | None = None,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
    **kwargs: Any,
) -> _Result:
    """Call ``function`` in an ``async_save_on_cpu`` context."""
    if is_compiling():
        refuse("swap")
    with AsyncSaveOnCpu(policy_fn, group_swap, cpu_pool):
        return function(*args, **kwargs)
