"""One call of a block: what it is given, and how to make it again."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .. import _native
from . import sharding
from .arguments import Arguments, UnrepeatableError, tensors_in
from .state import ModuleState, RandomState

_log = logging.getLogger("ebbtide")


class Call:
    """It outlives the forward pass only if the plan reruns it, and holds no input."""

    def __init__(self, path: str, block: nn.Module, target: Callable[..., Any]) -> None:
        self._path, self._target = path, target
        self._modules = list(block.modules())

    def offer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        """Give a function that makes the call, or raise `UnrepeatableError`."""
        tensors: list[torch.Tensor] = []
        numbers: dict[int, int] = {}

        def number(tensor: torch.Tensor) -> int:
            if numbers.setdefault(id(tensor), len(tensors)) == len(tensors):
                tensors.append(tensor)
            return numbers[id(tensor)]

        self._arguments = Arguments((args, kwargs), number)
        inputs = len(tensors)
        self._buffers = [
            (module, name, number(_plain(buffer)))
            for module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        weights = [*self._arguments.weights, *self._weights()]

        def run(is_captured: bool) -> tuple[Any, list[torch.Tensor]]:
            if is_captured:
                self._likenesses = [_Likeness(tensor) for tensor in tensors]
                self._module_state = ModuleState(self._modules)
                self._random_state = RandomState()
            result = self._target(*args, **kwargs)
            if is_captured:
                self._random_state.end()
            return result, list(tensors_in(result))

        return lambda: _native.call_block(
            self, self._path, tensors[:inputs], tensors[inputs:], weights, run
        )

    def blanks(self) -> list[torch.Tensor]:
        """Empty tensors, for Rust to fill with copies of the inputs and the buffers."""
        return [likeness.blank() for likeness in self._likenesses]

    def run_again(self, copies: list[torch.Tensor]) -> None:
        try:
            sharding.require_gathered(self._modules)
            for likeness, copy in zip(self._likenesses, copies, strict=True):
                likeness.apply(copy)
            args, kwargs = self._arguments.filled(copies)
            with (
                self._module_state.reinstated(),
                self._random_state.reinstated(),
                self._with_buffers(copies),
            ):
                self._target(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        except Exception as error:
            _log.info("ebbtide: block %s cannot be rerun: %s", self._path, error)
            raise

    def _weights(self) -> Iterator[torch.Tensor]:
        for module in self._modules:
            for value in (*module._parameters.values(), *vars(module).values()):
                if issubclass(type(value), torch.Tensor):
                    yield value

    @contextlib.contextmanager
    def _with_buffers(self, copies: list[torch.Tensor]) -> Iterator[None]:
        present = [(module, module._buffers.copy()) for module in self._modules]
        try:
            for module, name, number in self._buffers:
                module._buffers[name] = copies[number]
            yield
        finally:
            for module, buffers in present:
                if module._buffers:
                    module._buffers.clear()
                    module._buffers.update(buffers)


class _Likeness:
    """What code may ask of a tensor, beyond its layout and its values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._dtype, self._device = tensor.dtype, tensor.device
        self._needs_gradient = tensor.requires_grad
        self._attributes = vars(tensor).copy()

    def blank(self) -> torch.Tensor:
        return torch.empty(0, dtype=self._dtype, device=self._device)

    def apply(self, copy: torch.Tensor) -> None:
        copy.requires_grad_(self._needs_gradient)
        vars(copy).update(self._attributes)


def _plain(buffer: torch.Tensor) -> torch.Tensor:
    if type(buffer) is not torch.Tensor:
        raise UnrepeatableError(buffer)
    return buffer
