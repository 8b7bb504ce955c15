import os
import signal
from unittest import mock

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def restored_process():
    """Trainers keep settings in globals, and Lightning ignores a second Ctrl-C."""
    on_interrupt = signal.getsignal(signal.SIGINT)
    with mock.patch.dict(os.environ):
        yield
    signal.signal(signal.SIGINT, on_interrupt)
    AcceleratorState._reset_state(reset_partial_state=True)
