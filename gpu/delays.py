"""Holds up one of a GPU's engines at every module, so that a missing wait shows."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from programs import ROWS, WIDTH
from torch.nn.modules.module import register_module_forward_hook

ENGINES = ("compute", "to_host", "to_device")
SLEEP_CYCLES = 4_000_000


def delay_for(engine: str) -> Callable[[], None]:
    """Give a function that takes a few milliseconds of the engine's time."""
    if engine == "compute":
        return lambda: torch.cuda._sleep(SLEEP_CYCLES)
    # ebbtide's copy streams are out of reach, but they queue for the same engines.
    on_device = torch.empty(2 * ROWS, WIDTH, device="cuda")
    pinned = torch.empty(2 * ROWS, WIDTH, pin_memory=True)
    to, source = (pinned, on_device) if engine == "to_host" else (on_device, pinned)
    stream = torch.cuda.Stream()
    on_device.record_stream(stream)

    def copy() -> None:
        with stream:
            to.copy_(source, non_blocking=True)

    return copy


@contextlib.contextmanager
def delaying(engine: str) -> Iterator[None]:
    """Also overwrite the block that was freed last, in both passes."""
    delay = delay_for(engine)

    def disturb(like: torch.Tensor) -> None:
        torch.full_like(like, torch.nan)
        delay()

    def after_module(_module, _inputs, output: torch.Tensor) -> None:
        disturb(output)
        if output.requires_grad:
            output.register_hook(disturb)

    with register_module_forward_hook(after_module):
        yield
