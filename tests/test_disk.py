"""What spilling leaves of a disk, and what it says of its writes."""

import re
import subprocess
import sys

import pytest
from support import MIB, ROOT, mlp, session, step

PRELUDE = """
import os, pathlib, shutil, tempfile, warnings
from support import *
from ebbtide import activation_memory as manual
torch.set_num_threads(1)
folder, model = pathlib.Path(tempfile.gettempdir()), mlp(24)
expected = step(PLAIN, model)
free_mib = lambda: shutil.disk_usage(folder).free / MIB
seen = []
def watched_step(scope, model):
    with scope:
        loss = loss_of(model)
        seen.append(free_mib())
        loss.backward()
    assert_same(take_gradients(model), expected)
"""
SPILLERS = {
    "session": "scope = session(planner='overlap'); "
    "moved = lambda: scope.stats().offloaded_bytes",
    "swaps": "scope, moved = PLAIN, manual.swapped_bytes; "
    "model = nn.Sequential(*map(manual.swap_wrapper, model))",
}


def run_on_a_disk_of(mib, folder, source):
    """The disk is a tmpfs in a namespace of the process's own."""
    mount = f'mount -t tmpfs -o size={mib}m none "$0" && TMPDIR="$0" exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    if subprocess.run([*launcher, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    result = subprocess.run(
        [*launcher, sys.executable, "-c", source],
        cwd=ROOT / "tests",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("spiller", SPILLERS)
def test_spills_leave_room_also_once_the_disk_has_filled_up(spiller, tmp_path):
    source = f"""{PRELUDE}
# The default folder would be another, since this one is in RAM.
subprocess.run(["mount", "--bind", folder, "/var/tmp"], check=True)
{SPILLERS[spiller]}
for _ in range(2):
    watched_step(scope, model)
assert moved() > 32 * MIB and 64 <= min(seen) < 128 and free_mib() == 160, seen

(folder / "checkpoint").write_bytes(bytes(128 * MIB))
for _ in range(2):
    watched_step(scope, model)
assert 16 <= min(seen) < 32 and free_mib() == 32, seen
"""
    warned = run_on_a_disk_of(160, tmp_path, source).stderr
    assert warned.count("left for checkpoints and other files") == 1


def test_the_report_says_what_has_been_written(tmp_path):
    model, managed, total = mlp(), session(planner="overlap"), 0
    for _ in range(3):
        step(managed, model)
        total += managed.stats().offloaded_bytes
    text = managed.report(tmp_path / "page.html")
    pattern = r"written +([\d.]+) MiB +of activations; ([\d.]+) MiB in all steps"
    figures = [float(mib) * MIB for mib in re.search(pattern, text).groups()]
    assert figures == pytest.approx([managed.stats().offloaded_bytes, total], rel=0.01)
    assert "of activations; " in (tmp_path / "page.html").read_text()


def test_a_session_tells_its_planner_that_the_disk_wears():
    class Reader:
        def build(self, trace, limits):
            raise LookupError(limits.tier_wears)

    with pytest.raises(LookupError, match="True"):
        step(session(planner=Reader()), mlp())
