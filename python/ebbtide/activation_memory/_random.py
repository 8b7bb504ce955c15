"""Lets a rerun skip work that drew random numbers, and still draw the same after it."""

import torch

from ._tensors import unseen


class RandomState:
    """The default generators at one moment."""

    def __init__(self) -> None:
        # The tuple is empty until CUDA has started.
        generators = (torch.default_generator, *torch.cuda.default_generators)
        with unseen():
            self._states = [(source, source.get_state()) for source in generators]

    @classmethod
    def since(cls, earlier: "RandomState") -> "RandomState":
        """The present state of the generators that have been drawn from since then."""
        now, before = cls(), dict(earlier._states)
        with unseen():
            now._states = [
                (source, state)
                for source, state in now._states
                if source not in before or not torch.equal(state, before[source])
            ]
        return now

    def restore(self) -> None:
        with unseen():
            for source, state in self._states:
                source.set_state(state)
