"""Loads the stand-in driver, and steers it."""

import contextlib
import ctypes
import enum
import os
from collections import Counter
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_double, c_size_t
from pathlib import Path

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
PATH = TARGET / "debug/libebbtide_cuda_stand_in.so"
NEVER = 2**64 - 1

if not PATH.exists():
    raise RuntimeError(f"{PATH} is missing; run `cargo xtask gpu-test --stand-in`")
_library = ctypes.CDLL(PATH, ctypes.RTLD_GLOBAL)


def _function(name, result, *parameters):
    return ctypes.CFUNCTYPE(result, *parameters)((f"stand_in_{name}", _library))


_reschedule = _function("reschedule", None, c_size_t, c_double)
_ignore_waits = _function("ignore_waits", None, c_size_t, c_size_t)
_fail_calls = _function("fail_calls", None, c_char_p, c_size_t, c_size_t)
_set_capturing = _function("set_capturing", None, c_size_t, c_bool)
_take_calls = _function("take_calls", c_char_p)
_take_faults = _function("take_faults", c_char_p)
pinned_bytes = _function("pinned_bytes", c_size_t)
leave_free = _function("leave_free", c_size_t, c_size_t)
context_references = _function("context_references", c_size_t, c_size_t)


class Engine(enum.IntEnum):
    COMPUTE = 0
    TO_HOST = 1
    TO_DEVICE = 2


# A schedule is a number: everything late, then each engine early, then the seeded ones.
LATE = 0


def early(engine: Engine) -> int:
    return 1 + engine


def schedules(seeds: int) -> range:
    return range(1 + len(Engine) + seeds)


def reschedule(schedule: int, link_slowdown: float = 500) -> None:
    """Finish all work, and go on under a schedule.

    By default the link is so slow that `joint` both offloads and reruns.
    """
    _reschedule(schedule, link_slowdown)


@contextlib.contextmanager
def ignoring_waits(waiter: Engine, awaited: Engine) -> Iterator[None]:
    """Drop the waits between two engines that are issued meanwhile."""
    _ignore_waits(waiter, awaited)
    try:
        yield
    finally:
        _ignore_waits(NEVER, NEVER)


@contextlib.contextmanager
def failing(prefix: str, after: int = 0, times: int = NEVER) -> Iterator[None]:
    """Fail calls whose names start with `prefix`."""
    _fail_calls(prefix.encode(), after, times)
    try:
        yield
    finally:
        _fail_calls(b"", 0, 0)


@contextlib.contextmanager
def capturing(stream) -> Iterator[None]:
    """Make a stream current and capture it. What is captured never runs."""
    with stream:
        _set_capturing(stream.stream_id, True)
        try:
            yield
        finally:
            _set_capturing(stream.stream_id, False)


def take_calls() -> Counter[str]:
    """Count the calls since this was last asked, torch's blocking ones among them."""
    return Counter(_take_calls().decode().split())


def slow_ones(calls: Counter[str]) -> dict[str, int]:
    """Pick the calls that block the host, pin memory, or make or destroy an object."""
    words = ("Synchronize", "Create", "Destroy", "cuMemHost", "cuMemFree")
    return {name: n for name, n in calls.items() if any(w in name for w in words)}


def take_faults() -> list[str]:
    return _take_faults().decode().splitlines()
