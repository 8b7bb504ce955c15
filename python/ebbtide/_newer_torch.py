"""Brings back into the shim's view what torch 2.11 showed it, and 2.16 does not."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils import checkpoint

from ._session import OffloadSession


def adapt() -> None:
    if hasattr(OpOverload, "_enable_pyobj_dispatch"):
        _dispatch_custom_ops()
    if hasattr(checkpoint, "_make_saved_tensor"):
        _hook_checkpoint_inputs(checkpoint)


def _dispatch_custom_ops() -> None:
    """Called straight from Python, their writes would get past the write barrier."""
    OpOverload._can_enable_pyobj_dispatch = lambda _: False  # type: ignore[attr-defined]
    defined: list[Any] = list(OPDEFS.values())
    for definition in defined:
        definition._opoverload._enable_pyobj_dispatch(False)


class _NoopSaveInputs(torch.autograd.Function):
    """The shim hooks a save made from Python only inside a Function of this name."""

    @staticmethod
    def forward(ctx: Any, save: Callable[[], Any]) -> Any:
        return save()


def _hook_checkpoint_inputs(module: Any) -> None:
    """Saved outside any Function, they would all stay resident."""
    make_save = module._make_saved_tensor

    def make_hooked_save(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        def save() -> Any:
            return make_save(tensor, *args, **kwargs)

        return _NoopSaveInputs.apply(save) if _may_hook(tensor) else save()  # type: ignore[no-untyped-call]

    module._make_saved_tensor = make_hooked_save


def _may_hook(tensor: torch.Tensor) -> bool:
    return (
        OffloadSession.get_active() is not None
        # A hooked save comes back without its class and attributes.
        and type(tensor) is torch.Tensor
        and not vars(tensor)
        # A Function hides tangents from its body, and transforms refuse this one.
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
    )
