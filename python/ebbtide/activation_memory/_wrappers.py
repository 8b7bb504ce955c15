"""Modules that checkpoint, exclude or swap each call of another."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ._checkpoint import Options, run_checkpoint
from ._compiling import is_compiling, refuse
from ._exclusion import call_excluded
from ._pool import PinnedMemoryPool
from ._saved import Swapper
from ._swap import AsyncSaveOnCpu, TensorPolicy
from ._wrapper_base import ActivationWrapper

_OPTIONS = tuple(field.name for field in dataclasses.fields(Options))


class CheckpointWrapper(ActivationWrapper):
    """What ``checkpoint_wrapper`` returns."""

    def __init__(self, module: Callable[..., Any], **checkpoint_kwargs: Any) -> None:
        super().__init__(module)
        own = {
            key: checkpoint_kwargs.pop(key)
            for key in _OPTIONS
            if key in checkpoint_kwargs
        }
        self._options = Options(**own)
        self._function_kwargs = checkpoint_kwargs
        self._swapper = Swapper()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._options.swap_inputs and not is_compiling():
            _keep_open(self._swapper)
        kwargs = {**self._function_kwargs, **kwargs}
        return run_checkpoint(self._wrapped_module, args, kwargs, self._options)


class CheckpointExcludeWrapper(ActivationWrapper):
    """What ``checkpoint_exclude_wrapper`` returns."""

    def __init__(self, module: Callable[..., Any], *, save_output: bool = True) -> None:
        if not isinstance(save_output, bool):
            raise ValueError(f"save_output is {save_output!r}; give True or False")
        super().__init__(module, track_overlaps=False)
        self.save_output = save_output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_excluded(self._wrapped_module, args, kwargs, self.save_output)


class SwapWrapper(ActivationWrapper):
    """What ``swap_wrapper`` returns."""

    def __init__(
        self,
        module: Callable[..., Any],
        policy_fn: TensorPolicy | None = None,
        group_swap: bool = False,
        cpu_pool: PinnedMemoryPool | None = None,
    ) -> None:
        super().__init__(module)
        self._settings = policy_fn, group_swap, cpu_pool
        self._swapper = Swapper()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            refuse("swap_wrapper")
        _keep_open(self._swapper)
        with AsyncSaveOnCpu(*self._settings):
            return self._wrapped_module(*args, **kwargs)


def _keep_open(swapper: Swapper) -> None:
    """Spares each step the making of new files and threads."""
    if torch.is_grad_enabled():
        _ = swapper.native


def checkpoint_wrapper(
    module: Callable[..., Any], **checkpoint_kwargs: Any
) -> CheckpointWrapper:
    """Wrap ``module`` so that each call goes through ``checkpoint``."""
    return CheckpointWrapper(module, **checkpoint_kwargs)


ckpt_wrapper = checkpoint_wrapper


def checkpoint_exclude_wrapper(
    module: Callable[..., Any], *, save_output: bool = True
) -> CheckpointExcludeWrapper:
    """Wrap a part of a checkpointed function so that reruns skip it.

    It keeps what it saves, apart from its inputs, which the rerun makes again.

    Args:
        save_output: Keep its output for the rerun. Without, the output may only be
            passed directly to another excluded region.
    """
    return CheckpointExcludeWrapper(module, save_output=save_output)


def swap_wrapper(
    module: Callable[..., Any],
    policy_fn: TensorPolicy | None = None,
    group_swap: bool = False,
    cpu_pool: PinnedMemoryPool | None = None,
) -> SwapWrapper:
    """Wrap ``module`` so that each call runs in an ``async_save_on_cpu`` context."""
    return SwapWrapper(module, policy_fn, group_swap, cpu_pool)
