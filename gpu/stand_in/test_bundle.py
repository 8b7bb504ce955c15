"""The bundle's checks, so that they are known to work before they meet a GPU."""

import machine
import processes
import pytest
from checks import Bits, Memory, Mishaps  # noqa: F401


@pytest.mark.filterwarnings("ignore::ebbtide.OffloadWarning")
def test_a_reload_as_backwards_first_work():
    processes.reload_before_any_kernel("cuda:1")


def test_the_link_is_measured():
    assert all(figure > 0 for figure in machine.link_figures(size=2**16).values())
