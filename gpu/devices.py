"""All that differs between a benchmark on a GPU and its rehearsal on the CPU."""

import ctypes
from pathlib import Path

import torch

MIB = 2**20


class Cuda:
    """A GPU. Its memory is what torch's allocator has handed out, and has taken."""

    dtype = torch.bfloat16

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def reset_peaks(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self.baseline = torch.cuda.memory_allocated()

    def peaks(self) -> dict[str, float]:
        allocated = torch.cuda.max_memory_allocated()
        return {
            "activation_mib": (allocated - self.baseline) / MIB,
            "allocated_mib": allocated / MIB,
            "reserved_mib": torch.cuda.max_memory_reserved() / MIB,
        }


class Cpu:
    """The CPU in a GPU's place. Its memory is the process's resident set."""

    dtype = torch.float32

    def __init__(self) -> None:
        mmap_threshold = -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 65536)  # Or freed tensors stay.
        torch.set_num_threads(1)

    def describe(self) -> str:
        return "CPU"

    def synchronize(self) -> None:
        pass

    def reset_peaks(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.baseline = status_mib("VmRSS")

    def peaks(self) -> dict[str, float]:
        peak = status_mib("VmHWM")
        growth = peak - self.baseline
        return {"activation_mib": growth, "allocated_mib": peak, "reserved_mib": peak}


def status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(s.split()[1]) for s in lines if s.startswith(f"{field}:")) / 1024


def open_device(name: str) -> Cuda | Cpu:
    return Cpu() if name == "cpu" else Cuda()
