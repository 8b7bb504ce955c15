import pytest
import torch

import ebbtide


@pytest.fixture(scope="session", autouse=True)
def compiled_shim():
    """Compile the shim before any test with a time limit needs it."""
    torch.set_num_threads(1)
    ebbtide.OffloadSession(ebbtide.OffloadConfig(1)).close()
