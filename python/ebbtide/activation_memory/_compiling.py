"""What happens while ``torch.compile`` captures a graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.utils import checkpoint as torch_checkpoint

from ._policy import CheckpointPolicy, as_policy, is_ignored

_Result = TypeVar("_Result")


def is_compiling() -> bool:
    """Whether ``torch.compile`` or ``torch.export`` is capturing this code."""
    return torch.compiler.is_compiling()


def refuse(features: str) -> NoReturn:
    message = (
        f"{features} cannot be used under torch.compile; "
        "compile the module first, and wrap the compiled module"
    )
    # The compiler answers an exception by running the code eagerly, where it would
    # never be raised. After a break, it is.
    torch._dynamo.graph_break(message)
    raise ValueError(message)


def uncompiled(hook: Callable[..., _Result]) -> Callable[..., _Result]:
    """Hide a hook from the compiler, which traces whatever runs between two graphs."""
    # Importing the compiler takes a second and much memory.
    if "torch._dynamo" not in sys.modules:
        return hook
    return functools.partial(_call_uncompiled, hook)


@_disable_dynamo
def _call_uncompiled(hook: Callable[..., _Result], *args: object) -> _Result:
    return hook(*args)


def create_native_selective_checkpoint_contexts(
    policy_fn: Callable[..., object],
) -> tuple[Any, Any]:
    """PyTorch's own selective contexts, which the compiler understands.

    ``policy_fn`` returns a ``SAVE`` or ``RECOMPUTE`` member of either enum.
    """
    if not callable(policy_fn):
        raise TypeError(f"policy_fn is {policy_fn!r}; give a function")

    def ask(ctx: object, op: object, /, *args: object, **kwargs: object) -> object:
        if is_ignored(op):
            return torch_checkpoint.CheckpointPolicy.PREFER_RECOMPUTE
        return _native_policy(policy_fn(ctx, op, *args, **kwargs))

    contexts: tuple[Any, Any] = torch_checkpoint.create_selective_checkpoint_contexts(
        ask
    )  # type: ignore[no-untyped-call]
    return contexts


def _native_policy(answer: object) -> torch_checkpoint.CheckpointPolicy:
    complaint = (
        f"policy_fn returned {answer!r}; under torch.compile, return one of the "
        "SAVE or RECOMPUTE members of CheckpointPolicy"
    )
    if not isinstance(answer, CheckpointPolicy | torch_checkpoint.CheckpointPolicy):
        raise TypeError(complaint)
    if as_policy(answer) in (None, CheckpointPolicy.MUST_SWAP):
        raise ValueError(complaint)
    return torch_checkpoint.CheckpointPolicy[answer.name]
