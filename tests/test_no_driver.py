"""With no CUDA driver, or too old a one, the CPU trains and CUDA gets the remedy."""

import ctypes.util
import os
import subprocess
import sys

import pytest

PROGRAM = """
import torch
from ebbtide import OffloadConfig, OffloadSession

x = torch.randn(1024, 256, requires_grad=True)
with OffloadSession(OffloadConfig(8)) as session:
    y = x
    for _ in range(16):
        y = y.tanh()
    y.sum().backward()
assert session.stats().offloaded_bytes > 0

try:
    OffloadSession(OffloadConfig(8, device="cuda:0")).__enter__()
except RuntimeError as error:
    print(error)
"""


def refusal(**variables):
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="there is a driver")
def test_with_no_driver():
    assert "install NVIDIA's driver" in refusal()


def test_with_a_driver_that_lacks_a_function(tmp_path):
    build = ["c++", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=b"int cuInit(unsigned f) { return 0; }", check=True)
    message = refusal(LD_LIBRARY_PATH=str(tmp_path))
    assert "has no cuDeviceGet; update it to one that supports CUDA 12.0" in message
