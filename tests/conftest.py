import gc
import importlib
import signal
import subprocess
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import warm
from support import ROOT

import ebbtide
from ebbtide._native import is_state_paged


def pytest_collection_finish():
    # Tests collect garbage to free graphs, and need not walk the libraries each time.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def compiled_shim():
    """Compile the shim before any test with a time limit needs it."""
    torch.set_num_threads(1)
    ebbtide.OffloadSession(ebbtide.OffloadConfig(1)).close()


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell's background job ignores Ctrl-C, and so would the tests' children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def wear_is_no_tests_fault():
    """All the sessions of a process count together, and any of them may warn."""

    def warn(message, category, stacklevel):
        if "wears an SSD out" not in message:
            warnings.warn(message, category, stacklevel=stacklevel + 1)

    with mock.patch("ebbtide._session.warnings", SimpleNamespace(warn=warn)):
        yield


@pytest.fixture(scope="module", autouse=True)
def state_comes_back():
    """While a tensor that one test has paged is away, all later sessions page state."""
    yield
    roomy = ebbtide.OffloadSession(
        ebbtide.OffloadConfig(max_memory="1TiB", device="cpu")
    )
    for _ in range(32):
        if is_state_paged():
            with roomy:
                pass
    roomy.close()


@pytest.fixture(scope="session")
def faulty_disk(tmp_path_factory):
    library = tmp_path_factory.mktemp("mock") / "faulty_disk.so"
    source = Path(__file__).parent / "programs" / "faulty_disk.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return str(library)


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("apart.PROCESSES", warm.processes())
    return importlib.import_module


@pytest.fixture
def folder():
    """On a disk, which the temporary folder may not be."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path:
        yield path
