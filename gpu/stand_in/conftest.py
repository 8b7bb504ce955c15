import torch_device  # isort: skip

import gc

import driver
import pytest
import torch


@pytest.fixture(autouse=True)
def within_the_drivers_rules():
    driver.reschedule(driver.LATE)
    driver.take_calls()
    yield
    torch.cuda.synchronize()
    failed_kernels = torch_device.take_failed_kernels()
    assert driver.take_faults() == []
    assert failed_kernels == 0


def pytest_collection_finish():
    # Tests collect garbage to free graphs, and need not walk all of torch each time.
    gc.freeze()
