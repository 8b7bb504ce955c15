"""The process's real memory, each time in a process of its own."""

import pytest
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
    result = run_python(f"""{PRELUDE}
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
