"""What pinned memory cannot take goes on to disk."""

import contextlib
import dataclasses
import functools
import gc
import subprocess
import sys
from pathlib import Path

import driver
import launch
import pytest
import torch
from programs import RESIDUAL, Program, assert_followed_its_plan, on_host, residual
from test_parking import HOLDING, hidden_states

from ebbtide import OffloadWarning

FIRST_SLAB = 16 << 20
# Each of its four buffers takes a quarter of an activation.
STAGING = 128 << 10
SHORT = dataclasses.replace(RESIDUAL, steps=2)
# It offloads more than one slab.
DEEP = Program(functools.partial(residual, 48), steps=3)


@pytest.fixture(autouse=True)
def no_earlier_session_frees_pinned_memory():
    gc.collect()


def spill_files(folder):
    files = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if descriptor.readlink().is_relative_to(folder):
                files.append(descriptor)
    return files


def is_written(file):
    with file.open("rb") as contents:
        return any(contents.read(4096))


@pytest.mark.parametrize("schedule", [driver.LATE, driver.schedules(seeds=1)[-1]])
def test_activations_fill_pinned_memory_and_go_on_to_disk(schedule, tmp_path):
    session = DEEP.session(0.15, planner="overlap", spill_dir=tmp_path)
    driver.reschedule(schedule)
    before = driver.pinned_bytes()
    with driver.pinning_at_most(FIRST_SLAB + STAGING):
        assert DEEP.keeps_its_bits(session)
    assert_followed_its_plan(session)
    assert session.stats().offloaded_bytes > FIRST_SLAB
    assert driver.pinned_bytes() - before == FIRST_SLAB + STAGING
    assert any(map(is_written, spill_files(tmp_path)))
    assert list(tmp_path.iterdir()) == []


def test_plans_spare_the_disk_once_it_is_used(tmp_path):
    for pinned, spills in [(FIRST_SLAB, False), (STAGING, True)]:
        session = RESIDUAL.session(planner="overlap", spill_dir=tmp_path)
        with driver.pinning_at_most(pinned):
            assert RESIDUAL.keeps_its_bits(session)
        assert ("in all steps so far" in str(session.report())) == spills


def test_the_cap_covers_the_disk(tmp_path):
    session = SHORT.session(
        planner="overlap", spill_dir=tmp_path, max_offload_activation_mb=0.5
    )
    with (
        driver.pinning_at_most(STAGING),
        pytest.warns(OffloadWarning, match="max_offload_activation_mb"),
    ):
        assert SHORT.keeps_its_bits(session)
    assert 0 < sum(file.stat().st_size for file in spill_files(tmp_path)) <= 2**19


def test_a_folder_in_ram_is_no_third_level():
    session = SHORT.session(planner="overlap", spill_dir="/dev/shm")
    with (
        driver.pinning_at_most(STAGING // 2),
        pytest.warns(OffloadWarning, match="Nor can a disk take it.* is in RAM"),
    ):
        assert SHORT.keeps_its_bits(session)
    assert session.stats().offloaded_bytes <= STAGING // 2


def test_what_the_program_holds_stays_and_is_not_copied_in_vain(tmp_path):
    model, session = residual().cuda(), HOLDING.session(0.3, spill_dir=tmp_path)
    with (
        driver.pinning_at_most(STAGING),
        pytest.warns(OffloadWarning, match="still holds cannot go on to disk"),
        session,
        torch.no_grad(),
    ):
        states = hidden_states(model)
    assert driver.take_calls()["cuMemcpyDtoHAsync_v2"] == 0
    assert torch.equal(on_host(states[1]), on_host(states[0]) * 2)


EXIT_WITH_COPIES_IN_FLIGHT = f"""
import driver, programs
session = programs.RESIDUAL.session(planner="overlap")
with driver.pinning_at_most({STAGING}):
    programs.RESIDUAL.train(session)
    assert session.stats().offloaded_bytes > 0
    session.__enter__()
    loss = programs.loss_of(programs.residual().cuda())
"""


def test_a_process_exits_with_copies_to_disk_in_flight():
    result = subprocess.run(
        [sys.executable, "-c", EXIT_WITH_COPIES_IN_FLIGHT],
        env=launch.environment(),
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
