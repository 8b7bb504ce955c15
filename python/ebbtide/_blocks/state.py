"""The Python state that a rerun sees as the first call did, and leaves as it found."""

import contextlib
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn


class ModuleState:
    """Each module's attributes, such as ``training``, and which weights are frozen."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes = [(module, vars(module).copy()) for module in modules]
        self._need_gradients = [
            (weight, weight.requires_grad)
            for module in modules
            for weight in module._parameters.values()
            if weight is not None and weight.is_leaf
        ]

    @contextlib.contextmanager
    def reinstated(self) -> Iterator[None]:
        present = ModuleState([module for module, _ in self._attributes])
        try:
            self._install()
            yield
        finally:
            present._install()

    def _install(self) -> None:
        for module, attributes in self._attributes:
            current = vars(module)
            for name in current.keys() - attributes.keys():
                del current[name]
            current.update(attributes)
        for weight, needs_gradient in self._need_gradients:
            if weight.requires_grad != needs_gradient:
                weight.requires_grad_(needs_gradient)


class RandomState:
    """Python's and NumPy's global generators, from now until ``end``."""

    def __init__(self) -> None:
        sources: list[tuple[Callable[[], Any], Callable[[Any], None]]]
        sources = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy.random"):
            # As bytes, because arrays do not compare.
            sources.append(
                (
                    lambda: pickle.dumps(numpy.get_state(legacy=False)),
                    lambda state: numpy.set_state(pickle.loads(state)),
                )
            )
        self._states = [(read, write, read()) for read, write in sources]

    def end(self) -> bool:
        """Say whether those that changed can be set back: no other thread may draw."""
        self._states = [entry for entry in self._states if entry[0]() != entry[2]]
        return not self._states or threading.active_count() == 1

    @contextlib.contextmanager
    def reinstated(self) -> Iterator[None]:
        with contextlib.ExitStack() as later:
            for read, write, state in self._states:
                later.callback(write, read())
                write(state)
            yield
