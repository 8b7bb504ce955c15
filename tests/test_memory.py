"""The process's real memory, each time in a process of its own."""

import itertools

import pytest
import warm
from support import MIB, run_python

PRELUDE = """
import gc, os, pathlib, torch
from support import *
torch.set_num_threads(1)
model = mlp(24)
step(PLAIN, model, rows=8)
"""


@pytest.mark.parametrize("planner", ["greedy", "overlap"])
def test_the_real_peak_is_within_the_budget_from_the_first_step(planner):
    result = run_python(f"""{PRELUDE}
managed = session(40, planner="{planner}")
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = status_mib("VmRSS")
for _ in range(4):
    step(managed, model, rows=7000)
print(status_mib("VmHWM") - before, managed.stats().unmanaged_peak_bytes / MIB)
""")
    peak, unmanaged = map(float, result.stdout.split())
    gradients = 1.5
    assert unmanaged > 160
    assert peak <= 1.05 * 40 + 8 + gradients


LOOPS = {
    "new_gradients": "backward(); update(); optimizer.zero_grad()",
    "kept_gradients": "backward(); update(); optimizer.zero_grad(set_to_none=False)",
    "accumulation": "backward(); backward(); update(); optimizer.zero_grad()",
    "cleared_in_the_step": "backward(optimizer.zero_grad); update()",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_process_stays_within_max_memory_as_optimizer_state_appears(loop):
    result = run_python(f"""{PRELUDE}
import warnings
warnings.simplefilter("error")
OffloadSession().close()
model = mlp(16, width=512)
optimizer = torch.optim.AdamW(model.parameters())
update = optimizer.step
limit = int(status_mib("VmRSS")) + 104
managed = OffloadSession(OffloadConfig(max_memory=f"{{limit}} MiB", device="cpu"))
pathlib.Path("/proc/self/clear_refs").write_text("5")
history = []

def backward(after_forward=lambda: None):
    with managed:
        loss = model(batch(2048, width=512)).square().mean()
        after_forward()
        loss.backward()
    history.append(managed.stats())

for _ in range(3):
    {LOOPS[loop]}
assert all(moved_bytes(stats) > 0 for stats in history) and history[-1].replayed
print(status_mib("VmHWM") / limit, history[0].budget_bytes - history[-1].budget_bytes)
""")
    share_of_limit, budget_lost = map(float, result.stdout.split())
    optimizer_state = 32 * MIB
    assert 0.95 < share_of_limit <= 1.01
    assert budget_lost >= optimizer_state


@pytest.mark.parametrize("ending", ["managed.close()", "del managed"])
def test_memory_and_files_go_with_the_session(ending):
    result = warm.run_python(f"""{PRELUDE}
def usage():
    print(status_mib("VmRSS"), len(os.listdir("/proc/self/fd")))
managed = session(100)
usage()
step(managed, model, rows=8192)
usage()
{ending}
usage()
""")
    before, during, after = (
        list(map(float, s.split())) for s in result.stdout.splitlines()
    )
    assert during[0] > before[0] + 90
    assert during[1] > before[1]
    assert after[0] < before[0] + 12
    assert after[1] == before[1]


@pytest.mark.parametrize(
    ("program", "limits"), [("scattered", [50, 90, 120]), ("fine_tune", [55, 80, 140])]
)
def test_a_lower_limit_never_gives_a_higher_peak(program, limits):
    source = f"from programs import ladder; ladder.main({program!r}, *{limits})"
    result = warm.run_python(source)
    peaks = list(map(float, result.stdout.split()))
    assert len(peaks) == len(limits), result.stderr
    assert peaks[0] > limits[0] + 4, "the ladder does not start below the floor"
    assert peaks[-1] < limits[-1] + 4
    assert all(lower < higher + 4 for lower, higher in itertools.pairwise(peaks)), peaks


def test_the_floor_leaves_out_what_is_let_go_just_before_backward():
    result = warm.run_python(f"""{PRELUDE}
weight, managed = torch.ones(1024, requires_grad=True), session(1024)
with managed:
    hidden, cache = torch.ones(256, 1024) * weight, []
    for _ in range(40):
        hidden = hidden.tanh()
        cache.append(hidden)
    total = weight.sum()
    for _ in range(2000):
        total = total + 1
    loss = hidden.square().sum() + total
    hidden.register_hook(lambda grad: grad + torch.ones(16 << 20).sum())
    cache.clear()
    loss.backward()
print(managed.stats().floor_bytes / MIB)
""")
    assert 64 < float(result.stdout) < 70


def test_memory_that_is_freed_between_steps_goes_back():
    result = warm.run_python(f"""{PRELUDE}
managed = OffloadSession()
step(managed, model, rows=64)
before = status_mib("VmRSS")
with torch.no_grad():
    model[0](batch(200_000))
print(status_mib("VmRSS") - before)
kept = torch.ones(64 << 20)
step(managed, model, rows=64)
del kept
print(status_mib("VmRSS") - before)
""")
    assert all(float(growth) < 48 for growth in result.stdout.split())


@pytest.mark.parametrize("budget", [None, 100])
def test_steady_steps_reuse_their_pages(budget):
    result = warm.run_python(f"""{PRELUDE}
import ctypes, resource
# With huge pages a fault is 2 MiB, and too few to count.
PR_SET_THP_DISABLE = 41
assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0
managed, model = session({budget}), mlp(6)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(8):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with managed:
        loss_of(model, rows=24_000).backward()
    optimizer.step()
    optimizer.zero_grad()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    print(faults * resource.getpagesize() / managed.stats().peak_resident_bytes)
""")
    first, *_, second_last, last = map(float, result.stdout.split())
    assert first > 0.9 and min(second_last, last) < 0.02


@pytest.mark.parametrize("place", ["in_the_step", "between_steps"])
def test_idle_pages_make_way_for_numpy_that_starts_late(place):
    result = warm.run_python(f"""{PRELUDE}
import numpy, time
managed, model = OffloadSession(), mlp(6)

def metric(here, index):
    if here == {place!r} and index >= 3:
        # In pieces, so that the test does not depend on how soon a thread is scheduled.
        pieces = [numpy.ones(2 << 20) for _ in range(12) if not time.sleep(0.02)]

for index in range(5):
    with managed:
        loss_of(model, rows=32_000).backward()
        metric("in_the_step", index)
    metric("between_steps", index)
    print(status_mib("VmHWM"), managed.stats().unmanaged_peak_bytes / MIB)
""")
    (before, tensors), (after, _) = (
        map(float, line.split()) for line in result.stdout.splitlines()[2::2]
    )
    assert tensors > 192
    assert after < before + 32


@pytest.mark.parametrize(
    "metric", ["numpy.ones(12 << 20).sum()", "held = numpy.ones(12 << 20)"]
)
def test_max_memory_leaves_room_for_a_numpy_metric_in_the_step(metric):
    result = warm.run_python(f"""{PRELUDE}
import numpy, warnings
OffloadSession().close()
limit = int(status_mib("VmRSS")) + 192
managed = OffloadSession(OffloadConfig(max_memory=f"{{limit}} MiB", device="cpu"))
model = mlp(16)
for index in range(4):
    with managed:
        loss = loss_of(model, rows=16_000)
        {metric}
        loss.backward()
        held = None
    assert moved_bytes(managed.stats()) > 0
    if index == 0:
        warnings.simplefilter("error")
        pathlib.Path("/proc/self/clear_refs").write_text("5")
print(status_mib("VmHWM") / limit)
""")
    assert 0.93 < float(result.stdout) <= 1.01
