"""Finds the C++ shim for the installed torch, and makes torch ready for it.

A binary fits one release of torch. A wheel carries some, and the source for any other.
"""

import ctypes
import functools
import threading
from pathlib import Path

from . import _shim_build, _shim_prebuilt

_OLDEST_TORCH = "2.11.0a0"

_installing = threading.Lock()


def require_recent_torch() -> None:
    import torch

    # Torch's version string compares as a version.
    if torch.__version__ < _OLDEST_TORCH:
        raise RuntimeError(
            f"ebbtide needs torch 2.11 or later, but {torch.__version__} is installed; "
            "upgrade torch"
        )


def install() -> Path:
    """Patch torch for the shim, once in a process, and give the library to load."""
    path = library()
    with _installing:
        _patch_torch()
    return path


@functools.cache
def _patch_torch() -> None:
    from . import (
        _census,
        _compiled,
        _newer_torch,
        _optimizers,
        _torch_hooks,
        _torch_names,
    )

    _torch_names.require_known()
    shim = open_library()
    _newer_torch.adapt()
    _torch_hooks.install(shim)
    _compiled.install(shim)
    _optimizers.install()
    _census.install()


def open_library() -> ctypes.PyDLL:
    """Opening it changes nothing in torch. Calls through the result keep the GIL."""
    path = library()
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise RuntimeError(
            f"cannot load ebbtide's libtorch shim: {error}; "
            f"delete {path}, and the next session compiles it again"
        ) from error


@functools.cache
def library() -> Path:
    """Find the shim, or compile it. It links to torch, which is imported."""
    match = prebuilt()
    if isinstance(match, Path):
        return match
    return _shim_build.compile_once(_shim_build.Torch.imported(), match.reason)


@functools.cache
def prebuilt() -> Path | _shim_prebuilt.NoMatch:
    require_recent_torch()
    match = _shim_prebuilt.find(_shim_build.Torch.imported())
    if isinstance(match, Path):
        try:
            ctypes.PyDLL(str(match))
        except OSError as error:
            return _shim_prebuilt.NoMatch(f"the prebuilt shim does not load ({error})")
    return match
