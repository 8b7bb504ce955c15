"""Makes the stand-in torch's `cuda`. Import this before torch, in a process of its own.

ebbtide's package and shim then run exactly as they ship.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import driver

SOURCES = Path(__file__).with_name("device")
DEVICES = 2


def compiled() -> Path:
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    identity = repr((str(torch), importlib.metadata.version("torch"), sources))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    library = driver.TARGET / "stand-in" / f"device-{digest}.so"
    library.parent.mkdir(exist_ok=True)
    with library.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = [
                *shlex.split(os.environ.get("CXX", "c++")),
                *("-std=c++20", "-O1", "-DNDEBUG", "-Wall", "-shared", "-fPIC"),
                *("-isystem", torch / "include", SOURCES / "device.cpp", "-o", partial),
                *(f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"),
            ]
            subprocess.run(command, check=True)
            partial.replace(library)
    return library


def redirect_torch_cuda(torch) -> None:
    """Send what calls CUDA's runtime directly to the device-neutral functions."""
    cuda, neutral = torch.cuda, torch.accelerator

    def exchange_device(index):
        before = neutral.current_device_index()
        neutral.set_device_index(index)
        return before if index >= 0 else -1

    cuda._initialized = True
    torch._C._cuda_getDevice = neutral.current_device_index
    torch._C._cuda_setDevice = neutral.set_device_index
    torch._C._cuda_getDeviceCount = cuda.device_count = lambda: DEVICES
    cuda._exchange_device = cuda._maybe_exchange_device = exchange_device
    cuda.is_current_stream_capturing = lambda: False
    cuda.is_bf16_supported = lambda: True
    cuda.get_device_name = lambda device=None: "stand-in"
    cuda.Stream = lambda device="cuda": torch.Stream(device)
    cuda.stream = lambda stream: stream or contextlib.nullcontext()
    cuda._sleep = lambda cycles: None  # The schedule does the delaying.
    for name in (
        *("current_stream", "synchronize", "empty_cache", "reset_peak_memory_stats"),
        *("memory_allocated", "max_memory_allocated", "max_memory_reserved"),
        "memory_stats",
    ):
        setattr(cuda, name, getattr(neutral, name))


def replace_fused_ops(torch) -> None:
    """These choose kernels that the CPU lacks."""

    def attention(query, key, value, is_causal=False, enable_gqa=False):
        fused = torch._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, is_causal=is_causal)[0]

    def rms_norm(x, _shape, weight, eps):
        return x * (x.square().mean(-1, keepdim=True) + (eps or 1e-6)).rsqrt() * weight

    torch.nn.functional.scaled_dot_product_attention = attention
    torch.nn.functional.rms_norm = rms_norm


def install() -> ctypes.CDLL:
    if "torch" in sys.modules:
        raise RuntimeError("torch is imported already; run these tests on their own")
    os.environ["EBBTIDE_TINY_PROGRAMS"] = "1"
    library = ctypes.CDLL(compiled())
    library.before_torch_is_imported()
    import torch

    torch.set_num_threads(1)
    generators = tuple(torch.Generator() for _ in range(DEVICES))
    torch.cuda.default_generators = generators
    addresses = (ctypes.c_void_p * DEVICES)(*(each._cdata for each in generators))
    library.after_torch_is_imported(addresses)
    redirect_torch_cuda(torch)
    replace_fused_ops(torch)
    return library


_library = install()
take_failed_kernels = _library.take_failed_kernels


@contextlib.contextmanager
def capacity(size: int):
    """Run out of memory beyond this many allocated bytes."""
    _library.set_capacity(ctypes.c_size_t(size))
    try:
        yield
    finally:
        _library.set_capacity(ctypes.c_size_t(driver.NEVER))
