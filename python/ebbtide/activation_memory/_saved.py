"""A tensor that is kept for backward, resident or handed to the native swapper."""

import functools
from collections.abc import Callable

import torch

from .. import _native
from ._tensors import alias, is_plain, is_weight, library, modified_in_place, unseen


def swapped_bytes() -> int:
    """How many bytes manual swaps have copied off the device in this process."""
    return _native.swapped_bytes()


def base_check_fn(tensor: torch.Tensor) -> bool:
    """Whether a tensor may be swapped: no parameter, no view of one, and not empty."""
    if not isinstance(tensor, torch.Tensor) or is_weight(tensor):
        return False
    return is_plain(tensor) and tensor.untyped_storage().nbytes() > 0


class Swapper:
    """A handle to the native swapper, whose files and threads last as long as any do.

    It is opened at first use, which may compile the shim.
    """

    def __init__(self, allowance: _native.Allowance | None = None) -> None:
        self.allowance = allowance

    @functools.cached_property
    def native(self) -> _native.Swapper:
        return _native.Swapper(library(), self.allowance)

    @property
    def is_open(self) -> bool:
        return "native" in vars(self)

    def __reduce__(self) -> tuple[object, ...]:
        return Swapper, ()


def prepare_to_follow_saves() -> None:
    """The shim must see a save begin, which is before its pack hook is called."""
    if torch.is_grad_enabled():
        library()


def follow_save(tensor: torch.Tensor) -> _native.Binding:
    """For a pack hook, which must call it before it makes a save of its own."""
    return _native.Binding.of_save(library(), tensor)


def unpack_hold(hold: _native.Swapped) -> torch.Tensor:
    with unseen():
        tensor = torch.empty(0, device="cpu")
    hold.unpack_into(tensor)
    return tensor


class Saved:
    """It starts resident, and its storage cannot move while it is.

    Autograd holds an op's input itself. So does this where backward could tell: for a
    custom function, and once the tensor has been rebound. Otherwise it holds an alias.
    """

    __slots__ = (
        "__weakref__",
        "_binding",
        "_is_itself",
        "_version",
        "hold",
        "resident",
        "substitute",
    )

    def __init__(
        self,
        tensor: torch.Tensor,
        binding: _native.Binding | None = None,
        keeps_identity: bool = True,
    ) -> None:
        self._binding = binding
        self._is_itself = bool(
            binding and keeps_identity and binding.is_functions_input()
        )
        self.resident: torch.Tensor | None = (
            tensor if self._is_itself else alias(tensor)
        )
        self._version = None if tensor.is_inference() else tensor._version
        self.hold: _native.Swapped | None = None
        # Set when the bytes have become part of a batch.
        self.substitute: Callable[[], torch.Tensor] | None = None

    def hand_over(self, swapper: Swapper) -> _native.Swapped | None:
        """Give the tensor to the swapper, unless it is of a kind that cannot move."""
        # A hold checks the version from now on, and would miss an earlier change.
        if self.resident is None or self._version is None or self._is_stale():
            return None
        self.hold = swapper.native.hold(self.resident, self._is_itself)
        if self.hold is not None:
            self.resident = None
        return self.hold

    def unpack(self) -> torch.Tensor:
        # While this lives, the bytes cannot leave again.
        values = self._unpack_values()
        if self._binding is None:
            return values
        itself = self._binding.envoy() if self._is_itself else self._binding.rebound()
        return values if itself is None else itself

    def _unpack_values(self) -> torch.Tensor:
        if self.substitute is not None:
            return self.substitute()
        if self.hold is not None:
            return unpack_hold(self.hold)
        if self._is_stale():
            raise modified_in_place("a tensor")
        assert self.resident is not None
        return self.resident

    def _is_stale(self) -> bool:
        assert self.resident is not None
        return self._version is not None and self.resident._version != self._version
