"""Looks at tensors without holding their memory, and without being seen to."""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from .. import _native, _shim

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


@functools.cache
def library() -> str:
    """Loads the shim, and gives its file in the form that is quickest to pass."""
    path = str(_shim.install())
    _native.load_shim(path)
    return path


def unseen() -> contextlib.AbstractContextManager[object]:
    """Hide bookkeeping from dispatch modes, which must see a rerun's ops repeat."""
    return torch._C._DisableTorchDispatch()


def next_node() -> int:
    """The number of this thread's next backward node, which serves as a clock."""
    number: int = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    return number


def innermost_hooks() -> Hooks:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def tensors_in(structure: object) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(structure):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif fields := _fields_of(leaf):
            yield from tensors_in(fields)


def tensors_in_objects(structure: object) -> dict[Hashable, torch.Tensor]:
    """Those in objects' own attributes, which ``tensors_in`` misses, by place."""
    return {
        (position, name, index): tensor
        for position, leaf in enumerate(tree_leaves(structure))
        if not _fields_of(leaf)
        for name, value in _attributes_with(torch.Tensor, leaf).items()
        for index, tensor in enumerate(tensors_in(value))
    }


def map_leaves(kind: type, change: Callable[[Any], object], structure: object) -> Any:
    """Rebuild a structure, with the leaves of a kind changed.

    It looks into whatever ``tensors_in`` does, and into an object's own attributes.
    """

    def visit(leaf: object) -> object:
        if isinstance(leaf, kind):
            return change(leaf)
        if fields := _fields_of(leaf) or _attributes_with(kind, leaf):
            leaf = copy.copy(leaf)
            for name, value in map_leaves(kind, change, fields).items():
                object.__setattr__(leaf, name, value)
        return leaf

    return tree_map(visit, structure)


def _fields_of(leaf: object) -> dict[str, object]:
    if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
        return {}
    names = (field.name for field in dataclasses.fields(leaf))
    return {name: getattr(leaf, name) for name in names if hasattr(leaf, name)}


def _attributes_with(kind: type, leaf: object) -> dict[str, object]:
    if callable(leaf) or isinstance(leaf, torch.Tensor | types.ModuleType):
        return {}
    return {
        name: value
        for name, value in getattr(leaf, "__dict__", {}).items()
        if any(isinstance(it, kind) for it in tree_leaves(value))
    }


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a storage, a dtype and strides say all that there is to the tensor."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def is_weight(tensor: torch.Tensor) -> bool:
    parameter = torch.nn.Parameter
    return isinstance(tensor, parameter) or isinstance(tensor._base, parameter)


def has_graph(tensor: torch.Tensor) -> bool:
    """Asking a stale view for its node would make a new one, or raise."""
    return tensor.requires_grad and (tensor._base is not None or not tensor.is_leaf)


def storage_key(tensor: torch.Tensor) -> int | None:
    """Names a plain tensor's storage for as long as that lives."""
    return torch._C._storage_address(tensor) if is_plain(tensor) else None  # type: ignore[attr-defined]


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory and version counter, with no node to make a cycle through."""
    # Inside a dispatch mode this key is off, and the alias would get its own counter.
    sharing = torch._C._SetExcludeDispatchKeyGuard(
        torch._C.DispatchKey.ADInplaceOrView, False
    )
    with sharing, unseen() if is_plain(tensor) else contextlib.nullcontext():
        return tensor.detach()


def modified_in_place(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} that backward needs has been modified by an inplace operation since "
        "it was saved; use the out-of-place form, or change a clone"
    )


class VersionWatch:
    """Tells whether a tensor has been changed in place, and lets its memory go."""

    __slots__ = ("_binding", "_version")

    def __init__(self, tensor: torch.Tensor | _native.Binding) -> None:
        if not isinstance(tensor, _native.Binding):
            tensor = _native.Binding.of_version(library(), tensor)
        self._binding = tensor
        self._version = tensor.version()

    def accept_changes(self) -> None:
        self._version = self._binding.version()

    def has_changed(self) -> bool:
        return self._binding.version() != self._version

    def undo_changes(self, later: contextlib.ExitStack) -> None:
        """When ``later`` closes, the tensor gets its present version back."""
        later.callback(self._binding.set_version, self._binding.version())
