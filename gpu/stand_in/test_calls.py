"""What a step asks of the driver, once it has a plan that is not being timed."""

import dataclasses
import gc

import driver
import pytest
import torch
from programs import RESIDUAL, assert_followed_its_plan

# Replays 1, 2, 4, 8 and so on are timed, and a new plan's recipes are tried once.
PROGRAM = dataclasses.replace(RESIDUAL, steps=8)
SETTLED = slice(6, 8)


def calls_of_settled_steps(session, schedule):
    calls = []

    def after_step():
        calls.append(driver.take_calls())
        # Each copy in flight has an event, so the host must not lead ever further.
        torch.cuda.synchronize()
        driver.take_calls()

    driver.reschedule(schedule)
    assert PROGRAM.keeps_its_bits(session, after_step)
    return calls[SETTLED]


@pytest.mark.parametrize("schedule", driver.schedules(seeds=0))
@pytest.mark.parametrize("planner", ["greedy", "overlap"])
def test_offloading_never_blocks_pins_or_creates(planner, schedule):
    for calls in calls_of_settled_steps(PROGRAM.session(planner=planner), schedule):
        assert calls["cuMemcpyDtoHAsync_v2"] > 0 and calls["cuMemcpyHtoDAsync_v2"] > 0
        assert driver.slow_ones(calls) == {}


@pytest.mark.parametrize("schedule", driver.schedules(seeds=0))
@pytest.mark.parametrize("planner", ["recompute", "joint"])
def test_reruns_block_once_to_read_their_checksums(planner, schedule):
    session = PROGRAM.session(planner=planner)
    for calls in calls_of_settled_steps(session, schedule):
        assert driver.slow_ones(calls) == {"frameworkSynchronize": 1}
    assert_followed_its_plan(session)


def test_a_step_that_fits_calls_nothing():
    session = PROGRAM.session(share=2)
    assert not any(calls_of_settled_steps(session, driver.LATE))
    assert session.stats().replayed


def test_closing_gives_back_pinned_memory_and_the_context():
    gc.collect()
    before = driver.pinned_bytes(), driver.context_references(0)
    session = RESIDUAL.session()
    RESIDUAL.train(session)
    assert driver.pinned_bytes() > before[0]
    # Autograd's thread lets go of a pass only after backward has returned.
    torch.ones(1, device="cuda", requires_grad=True).sin().backward()
    session.close()
    assert (driver.pinned_bytes(), driver.context_references(0)) == before
