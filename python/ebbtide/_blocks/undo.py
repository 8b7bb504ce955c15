"""Takes back what a rerun does to its modules' containers and to its weights."""

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@contextlib.contextmanager
def undoing_changes(
    modules: list[nn.Module], weights: Iterable[torch.Tensor]
) -> Iterator[None]:
    """The containers include those of the parameters, the buffers and the hooks."""
    containers = [
        (value, _contents(value))
        for module in modules
        for value in vars(module).values()
        if isinstance(value, dict | list | set)
    ]
    with torch._C.DisableTorchFunction():
        bindings = [_Bindings(weight) for weight in weights]
    try:
        yield
    finally:
        for container, contents in containers:
            _refill(container, contents)
        with torch._C.DisableTorchFunction():
            for binding in bindings:
                binding.restore()


class _Bindings:
    """A weight's data and hooks, which change with no write."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        is_dense = weight.layout is torch.strided and not weight.is_nested
        is_wrapper = torch._C._dispatch_keys(weight).has(torch._C.DispatchKey.Python)
        is_plain = is_dense and not is_wrapper and not weight.is_quantized
        self._data = weight.data if is_plain else None
        self._hooks = {name: set(getattr(weight, name) or ()) for name in _HOOKS}

    def restore(self) -> None:
        if self._data is not None and _place(self._weight) != _place(self._data):
            self._weight.data = self._data
        for name, known in self._hooks.items():
            hooks = getattr(self._weight, name) or {}
            for key in hooks.keys() - known:
                del hooks[key]


def _place(tensor: torch.Tensor) -> tuple[object, ...]:
    storage = torch._C._storage_address(tensor)  # type: ignore[attr-defined]
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _contents(container: Any) -> list[object]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, contents: list[object]) -> None:
    present = _contents(container)
    if len(present) == len(contents) and all(map(operator.is_, present, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)
