"""Steps in between a model and its blocks, for the length of each step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from . import finding
from .arguments import UnrepeatableError
from .call import Call

# `nn.Module.__call__` goes here if it is set, as by `module.compile()`. So a wrapper in
# this place is outside both the hooks and the compiler.
_ENTRY = "_compiled_call_impl"


class Watcher:
    """Between steps the model is exactly as the user made it."""

    def __init__(self, model: object, blocks: object) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; give an nn.Module")
        self._model, self._choice = model, finding.read_choice(blocks)
        self._paths = finding.find(model, self._choice)
        self._has_advised = False
        self._has_stepped = False
        self.has_seen_a_call = False
        self.obstacle: str | None = None

    def wrap(self) -> None:
        # Layers are often compiled or sharded after the session has been made.
        if not self._has_stepped:
            self._paths = finding.find(self._model, self._choice)
        for block, path in self._paths.items():
            if not isinstance(vars(block).get(_ENTRY), _Wrapper):
                vars(block)[_ENTRY] = _Wrapper(self, block, path)

    def unwrap(self) -> None:
        for block in self._paths:
            wrapper = vars(block).get(_ENTRY)
            if isinstance(wrapper, _Wrapper):
                del vars(block)[_ENTRY]
                if wrapper.compiled is not None:
                    vars(block)[_ENTRY] = wrapper.compiled

    def advice(self) -> str | None:
        """After a step, and once: why blocks are of no use, if they are not."""
        self._has_stepped = True
        if self._has_advised or (self.has_seen_a_call and self.obstacle is None):
            return None
        self._has_advised = True
        if not self._paths:
            return "the model has no repeated layers; name its blocks with blocks=[...]"
        return self.obstacle or (
            "no block of the model was called outside compiled code, so none can be "
            "rerun; if it is compiled as one graph, compiling each layer instead would "
            "save more memory"
        )


class _Wrapper:
    def __init__(self, watcher: Watcher, block: nn.Module, path: str) -> None:
        self._watcher, self._block, self._path = watcher, block, path
        self.compiled: Callable[..., Any] | None = vars(block).get(_ENTRY)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        target = self.compiled or self._block._call_impl
        if torch.compiler.is_compiling():
            return target(*args, **kwargs)
        self._watcher.has_seen_a_call = True
        run = self._offer(target, args, kwargs) if torch.is_grad_enabled() else None
        return run() if run else target(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module that is made during a step gets no wrapper."""
        return type(None), ()

    def _offer(
        self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[], Any] | None:
        try:
            return Call(self._path, self._block, target).offer(args, kwargs)
        except UnrepeatableError as error:
            is_cache = "cache" in error.kind.lower()
            remedy = "pass use_cache=False" if is_cache else "give it plain tensors"
            self._watcher.obstacle = (
                f"{self._path} cannot be rerun as a block, because a copy cannot stand "
                f"in for its {error.kind}; {remedy}"
            )
            return None
