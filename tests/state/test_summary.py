"""What a summary says of a whole process is so, and each advised limit is enough."""

import contextlib
import re
import warnings

import pytest
import torch
from support import run_python, status_mib
from torch import nn

from ebbtide import OffloadConfig, OffloadSession, OffloadWarning

from .harness import WEIGHTS_MIB, WIDTH, deep_mlp, fit, run


def figures(summary):
    """The peak and its parts, in MiB."""
    peak = int(re.search(r"peaked at (\d+) MiB", summary)[1])
    whole, *parts = map(int, re.findall(r"\d+", summary.splitlines()[1])[:6])
    assert sum(parts) == whole == peak and len(summary.splitlines()) <= 5
    return peak, parts


def three_models(start):
    """Their weights take 16, 8 and 4 MiB. The last is in no step and no optimizer."""
    scope, (first, second, _teacher) = start(), map(deep_mlp, (4, 2, 1))
    optimizers = [
        torch.optim.AdamW(first.parameters()),
        torch.optim.SGD(second.parameters(), momentum=0.9),
    ]
    for rows in (64, 64, 64, 64, 512):
        with scope:
            second(first(torch.randn(rows, WIDTH))).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    del first, second, _teacher, optimizers, optimizer
    stats, peak = scope.stats(), status_mib("VmHWM")
    scope.close()
    return scope._summary(), peak, stats.peak_resident_bytes / 2**20


def test_the_peak_is_the_kernels_and_its_parts_are_the_programs():
    (summary, real, added), *_ = run(three_models, limit_mib=4096)
    peak, parts = figures(summary)
    assert peak == pytest.approx(real, abs=1) and "within its limit" in summary
    assert parts[:4] == pytest.approx([28, 24, 40, added], abs=1.5)
    assert "Nothing had to move" in summary and "wrote" not in summary


def paged(start):
    scope, model = start(), deep_mlp()
    fit(scope, model, torch.optim.AdamW(model.parameters()))
    return scope._summary(), start.before


def test_paged_state_counts_only_while_it_is_in_memory():
    (summary, before), *_ = run(paged, limit_mib=WEIGHTS_MIB)
    _, (*tensors, rest) = figures(summary)
    assert WEIGHTS_MIB / 2 < sum(tensors) <= WEIGHTS_MIB and rest > 0.9 * before
    in_all = int(re.search(r"come to (\d+) MiB in all", summary)[1])
    assert in_all == pytest.approx(4 * WEIGHTS_MIB, abs=2)
    assert "waiting for copies" in summary
    # Each of the iterations writes most of the state.
    written = int(re.search(r"It wrote (\d+) MiB to disk", summary)[1])
    assert 8 * WEIGHTS_MIB < written < 24 * WEIGHTS_MIB


def wide_batch():
    layers = [nn.Linear(64, 512), *(nn.GELU() for _ in range(3)), nn.Linear(512, 64)]
    return nn.ModuleList([nn.Sequential(*layers), deep_mlp(12)]), 16384, {}


def one_large_weight():
    layers = [nn.Linear(64, WIDTH), nn.Linear(WIDTH, 12 * WIDTH)]
    return nn.ModuleList([nn.Sequential(*layers), deep_mlp(4)]), 8, {"fused": True}


def train(start, make, limit, iterations):
    """Gives its warnings, its summary and its peak."""
    config = OffloadConfig(max_memory=limit, device="cpu") if limit else start.config()
    with (
        contextlib.closing(OffloadSession(config)) as scope,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", OffloadWarning)
        models, rows, options = make()
        optimizer = torch.optim.AdamW(models.parameters(), **options)
        for iteration in range(iterations):
            for _ in range(1 + iteration % 2):
                with scope:
                    loss = models[0](torch.randn(rows, 64)).mean()
                    (loss + models[1](torch.randn(8, WIDTH)).mean()).backward()
            if iterations > 1:
                optimizer.step()
                optimizer.zero_grad()
    return [str(it.message) for it in caught], scope._summary(), status_mib("VmHWM")


@pytest.mark.parametrize("make", [wide_batch, one_large_weight])
def test_limits_that_are_advised_before_the_optimizer_has_run_are_enough(make):
    ((warning,), summary, _), *_ = run(train, make, None, 1, limit_mib=40)
    least = re.search(r"Set max_memory to (\d+)MiB", warning)[1]
    roomy = re.search(r"With max_memory at (\d+)MiB", summary)[1]
    assert f"Set max_memory to {least}MiB" in summary and int(least) < int(roomy)
    for limit in (least, roomy):
        (said, summary, peak), *_ = run(train, make, f"{limit}MiB", 3)
        assert said == [] and peak <= int(limit)
    assert "Nothing had to move" in summary


def test_there_is_a_summary_as_the_interpreter_exits():
    program = """
        import atexit, torch
        from support import loss_of, mlp, session

        def main():
            model = mlp(depth=24)
            optimizer = torch.optim.AdamW(model.parameters())
            for _ in range(2):
                with managed:
                    loss_of(model).backward()
                optimizer.step()

        managed = session(None)
        atexit.register(lambda: print(managed._summary()))
        main()
    """
    _, parts = figures(run_python(program).stdout)
    assert parts[:3] == pytest.approx([1.5, 1.5, 3], abs=1) and parts[3] > 48
