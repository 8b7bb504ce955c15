"""All that differs between a run on a GPU and its rehearsal on the CPU."""

import contextlib
import ctypes
import time
from collections.abc import Iterator
from pathlib import Path

import torch

MIB = 2**20


class Cuda:
    """A GPU. Its memory is what torch's allocator has handed out."""

    is_gpu = True

    def __init__(self, name: str) -> None:
        self.name = name
        torch.cuda.set_device(torch.device(name).index or 0)

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()
        self.baseline = torch.cuda.memory_allocated()

    def peak_mib(self) -> float:
        """Return the most that memory has grown since `reset_peak`."""
        return (torch.cuda.max_memory_allocated() - self.baseline) / MIB

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        self.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
        self.synchronize()

    def delay_compute(self) -> None:
        """Hold the current stream for about 10 ms, while the host and copies go on."""
        torch.cuda._sleep(20_000_000)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()


class Cpu:
    """The CPU in a GPU's place. Its memory is the process's resident set."""

    is_gpu = False
    name = "cpu"

    def __init__(self) -> None:
        self.libc = ctypes.CDLL(None)
        mmap_threshold = -3
        self.libc.mallopt(mmap_threshold, 65536)  # Or freed tensors stay resident.
        torch.set_num_threads(1)

    def describe(self) -> str:
        return "CPU"

    def synchronize(self) -> None:
        pass

    def reset_peak(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.baseline = status_mib("VmRSS")

    def peak_mib(self) -> float:
        return status_mib("VmHWM") - self.baseline

    def side_stream(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def delay_compute(self) -> None:
        time.sleep(0.001)

    def empty_cache(self) -> None:
        self.libc.malloc_trim(0)


def status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(s.split()[1]) for s in lines if s.startswith(f"{field}:")) / 1024


def open_device(name: str) -> Cuda | Cpu:
    return Cpu() if name == "cpu" else Cuda(name)
