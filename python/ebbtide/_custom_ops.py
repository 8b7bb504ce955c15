"""Keeps `torch.library.custom_op`'s operators where the shim can see them.

Torch 2.16 calls their kernels straight from Python, which fires no RecordFunction. What
they write would then get past the write barrier.
"""


def route_through_the_dispatcher() -> None:
    """Turn that shortcut off, for the operators defined so far and for later ones."""
    from torch._library.custom_ops import OPDEFS
    from torch._ops import OpOverload

    if not hasattr(OpOverload, "_enable_pyobj_dispatch"):
        return
    OpOverload._can_enable_pyobj_dispatch = lambda _: False  # type: ignore[attr-defined]
    for definition in list(OPDEFS.values()):
        definition._opoverload._enable_pyobj_dispatch(False)
