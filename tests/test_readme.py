"""The manual's Python samples run as they are written."""

import re

from support import MIB, PLAIN, ROOT, assert_same, mlp, run_python, session, step


def python_sample(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_readme_trains_within_its_budget():
    output = run_python(python_sample("README.md")).stdout
    peaks = re.findall(r"(\d+) MiB, not (\d+)", output)
    assert len(peaks) == 3
    assert all(int(peak) <= 96 < int(plain) for peak, plain in peaks)


def test_the_manual_samples_swap_and_share_a_rerun():
    page = (ROOT / "docs/manual-api.md").read_text()
    source = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    output = run_python(f"{source}print(len(handles), x.grad.any().item())").stdout
    assert output.splitlines() == ["6 MiB swapped", "4 True"]


def test_the_sample_planner_offloads():
    names = {}
    exec(python_sample("docs/sessions.md"), names)
    model, managed = mlp(), session(64, planner=names["OffloadEverything"]())
    for _ in range(2):
        assert_same(step(managed, model), step(PLAIN, model))
    assert managed.stats().offloaded_bytes > 20 * MIB
