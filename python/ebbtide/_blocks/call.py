"""One call of a block: what it is given, and how to make it again."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import _native
from . import sharding
from .arguments import Arguments, UnrepeatableError, tensors_in
from .state import ModuleState, RandomState
from .undo import undoing_changes

_CONTAINERS = (dict, list, tuple)

_log = logging.getLogger("ebbtide")


@dataclass
class StepState:
    """What calls share with the step that they are made in."""

    is_open: bool = True
    # Ctrl-C, or the like, that struck in a rerun.
    interruption: BaseException | None = None


class Call:
    """It outlives the forward pass only if the plan reruns it, and holds no input."""

    def __init__(
        self, step: StepState, path: str, block: nn.Module, target: Callable[..., Any]
    ) -> None:
        self._step, self._path, self._target = step, path, target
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
            {
                name: None if buffer is None else number(_plain(buffer))
                for name, buffer in module._buffers.items()
            }
            for module in self._modules
        ]

        def run(is_captured: bool) -> tuple[Any, list[torch.Tensor] | None]:
            if is_captured:
                self._likenesses = [_Likeness(tensor) for tensor in tensors]
                self._module_state = ModuleState(self._modules)
                self._random_state = RandomState()
            result = self._target(*args, **kwargs)
            if is_captured and not self._random_state.end():
                return result, None
            return result, list(tensors_in(result))

        return lambda: _native.call_block(
            self,
            self._path,
            tensors[:inputs],
            tensors[inputs:],
            self._weights(),
            sharding.has_sharded(self._modules),
            run,
        )

    def blanks(self) -> list[torch.Tensor]:
        """Empty tensors, for Rust to fill with copies of the inputs and the buffers."""
        return [likeness.blank() for likeness in self._likenesses]

    def keep_interruption(self, error: BaseException) -> bool:
        if self._step.is_open:
            self._step.interruption = error
        return self._step.is_open

    def run_again(self, copies: list[torch.Tensor]) -> None:
        if self._step.interruption:
            raise self._step.interruption
        try:
            sharding.require_gathered(self._modules)
            for likeness, copy in zip(self._likenesses, copies, strict=True):
                likeness.apply(copy)
            args, kwargs = self._arguments.filled(copies)
            with (
                self._module_state.reinstated(),
                self._random_state.reinstated(),
                undoing_changes(self._modules, self._weights()),
                self._with_buffers(copies),
            ):
                self._target(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            raise MemoryError(str(error)) from None
        except Exception as error:
            _log.info("ebbtide: block %s cannot be rerun: %s", self._path, error)
            raise

    def _weights(self) -> list[torch.Tensor]:
        """The tensors that the modules hold, bare or in a container, less buffers."""
        held: list[Any] = [*self._arguments.weights]
        for module in self._modules:
            for name, value in vars(module).items():
                if not isinstance(value, _CONTAINERS):
                    held.append(value)
                elif value and name != "_buffers":
                    held.extend(value.values() if isinstance(value, dict) else value)
        return [item for item in held if issubclass(type(item), torch.Tensor)]

    @contextlib.contextmanager
    def _with_buffers(self, copies: list[torch.Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as later:
            for module, numbers in zip(self._modules, self._buffers, strict=True):
                buffers = module._buffers
                for name, live in list(buffers.items()):
                    later.callback(buffers.__setitem__, name, live)
                    if name not in numbers:
                        del buffers[name]
                for name, number in numbers.items():
                    buffers[name] = None if number is None else copies[number]
            yield


class _Likeness:
    """What code may ask of a tensor, beyond its layout and its values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            self._dtype, self._device = tensor.dtype, tensor.device
            self._needs_gradient = tensor.requires_grad
        self._attributes = vars(tensor).copy()

    def blank(self) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            return torch.empty(0, dtype=self._dtype, device=self._device)

    def apply(self, copy: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            copy.requires_grad_(self._needs_gradient)
        vars(copy).update(self._attributes)


def _plain(buffer: torch.Tensor) -> torch.Tensor:
    if type(buffer) is not torch.Tensor:
        raise UnrepeatableError(buffer)
    return buffer
