"""Check that training programs give the same bits with and without a session.

    PYTHONPATH=tests python tests/cases/harness.py FILE... [-k NAME] [-v]

A case is a function ``case_*(scope) -> list[torch.Tensor]``. It runs under
``contextlib.nullcontext()`` in one fresh child process, and in another under a new
session for each planner and budget.
"""

import argparse
import contextlib
import datetime
import faulthandler
import functools
import gc
import hashlib
import importlib.util
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import this lazily; load it once, before forking.
import torch.distributed as dist
from sweep.isolation import cause_of_death
from torch import nn

BUDGET_MB = 2
EVERYTHING_FITS_MB = 4096
TIMEOUT_S = 60
ROWS, WIDTH = 2048, 128  # One float32 activation of this shape is 1 MB.


def mark(*, offload="required", ranks=1, steady=False, alone=False):
    """Say whether offloading must, may or must not occur at the default budget.

    A steady case repeats one step exactly, so its last step must replay a plan.
    One that measures its process runs alone, in a fresh child for each session.
    """
    assert offload in ("required", "optional", "forbidden")

    def apply(case):
        case.offload, case.ranks = offload, ranks
        case.steady, case.alone = steady, alone
        return case

    return apply


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH)


def mlp(depth=5):
    """Build a stack that saves two input-sized activations per block."""
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(depth))
    return nn.Sequential(*blocks)


def backward(output, **options):
    """Backpropagate the mean square of ``output`` and return that loss."""
    loss = output.square().mean()
    loss.backward(**options)
    return loss


def update(model):
    """Take one SGD step and return the gradients it used."""
    grads = [p.grad.clone() for p in model.parameters() if p.grad is not None]
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    model.zero_grad()
    return grads


def train(scope, model, step, steps=4):
    """Run each ``step(index)`` inside ``scope``; collect its values and gradients."""
    seen = []
    for index in range(steps):
        with scope:
            values = step(index)
        seen += [value.detach().clone() for value in values] + update(model)
    return seen


class CaseError(Exception):
    """The one-line reason a case did not pass."""


class WatchedSession:
    """A session that remembers the most it offloaded or recomputed in any step."""

    def __init__(self, planner, budget):
        from ebbtide import OffloadConfig, OffloadSession

        config = OffloadConfig(max_resident_activation_mb=budget, planner=planner)
        self.session = OffloadSession(config)
        self.offloaded, self.replayed = 0, False

    def __enter__(self):
        return self.session.__enter__()

    def __exit__(self, *error):
        suppress = self.session.__exit__(*error)
        stats = self.session.stats()
        moved = stats.offloaded_bytes + stats.recomputed_bytes
        self.offloaded, self.replayed = max(self.offloaded, moved), stats.replayed
        return suppress


def encode(tensor):
    """Reduce a result to a label and a hash; NaN and infinity are errors."""
    tensor = tensor.detach().to_dense().resolve_conj().resolve_neg()
    if not tensor.isfinite().all():
        raise ValueError("a result is not finite")
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.flatten())
    layout = f"{tuple(tensor.shape)} strides {tensor.stride()}"
    label = f"{tensor.dtype} {layout if tensor.dim() else tensor.item()}"
    return label, hashlib.sha256(flat.view(torch.uint8).numpy()).digest()


def report_of(case, scope):
    results = [encode(t) for t in case(scope)]
    if isinstance(scope, WatchedSession):
        scope.session.close()
    return results, getattr(scope, "offloaded", 0), getattr(scope, "replayed", 0)


def child(case, scope_makers, folder, rank, ranks, verbose):
    """Run one rank of a case in each scope, and leave the results in ``folder``."""
    if verbose:
        faulthandler.enable()
    else:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    torch.set_num_threads(1)
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    if ranks > 1:
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(str(folder / "store"), ranks),
            rank=rank,
            world_size=ranks,
            timeout=datetime.timedelta(seconds=TIMEOUT_S / 2),
        )
    for number, make_scope in enumerate(scope_makers):
        path = folder / f"run{number}-rank{rank}"
        signal.alarm(TIMEOUT_S)
        try:
            report = report_of(case, make_scope())
            if ranks > 1:
                dist.barrier()
        except BaseException as error:  # A native panic is not an Exception.
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            path.write_bytes(pickle.dumps(reason[:200]))
            raise
        # The next run compiles afresh, and inherits no graph.
        torch.compiler.reset()
        gc.collect()
        path.write_bytes(pickle.dumps(report))


def runs(case, scope_makers, verbose):
    """Yield each rank's ``(results, bytes moved, replayed)``, one scope at a time."""
    ranks = getattr(case, "ranks", 1)
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tasks = ((case, scope_makers, folder, r, ranks, verbose) for r in range(ranks))
        children = [fork.Process(target=child, args=task) for task in tasks]
        for process in children:
            process.start()
        for process in children:
            process.join()
        for number in range(len(scope_makers)):
            paths = [folder / f"run{number}-rank{rank}" for rank in range(ranks)]
            codes = [process.exitcode for process in children]
            yield read_reports(paths, codes, is_last=number + 1 == len(scope_makers))


def read_reports(paths, exit_codes, is_last):
    reports = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
    errors = [report for report in reports if isinstance(report, str)]
    for code, path in zip(exit_codes, paths, strict=True):
        if not path.exists() or (is_last and code < 0):
            errors.append(cause_of_death(code))
    if errors:
        raise CaseError(" / ".join(dict.fromkeys(errors)))
    return reports


def compare(expected, actual):
    if not expected:
        raise CaseError("the case returned nothing")
    if len(actual) != len(expected):
        raise CaseError(f"{len(actual)} results, expected {len(expected)}")
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        where = f"result {index} of {len(expected)}"
        if got[0] != want[0]:
            raise CaseError(f"{where} is {got[0]}, expected {want[0]}")
        if got[1] != want[1]:
            raise CaseError(f"{where} has different bits ({want[0]})")


def check(case, settings, verbose):
    try:
        [plain] = runs(case, [contextlib.nullcontext], verbose)
    except CaseError as error:
        raise CaseError(f"fails without a session: {error}") from None
    makers = [functools.partial(WatchedSession, *setting) for setting in settings]
    together = [[it] for it in makers] if getattr(case, "alone", False) else [makers]
    managed = (run for group in together for run in runs(case, group, verbose))
    for planner, budget in settings:
        try:
            check_under(case, plain, next(managed), budget)
        except CaseError as error:
            raise CaseError(
                f"{planner or 'default'} at {budget} MiB: {error}"
            ) from None


def check_under(case, plain, managed, budget):
    offload = getattr(case, "offload", "required")
    for (expected, *_), report in zip(plain, managed, strict=True):
        actual, offloaded, replayed = report
        compare(expected, actual)
        if getattr(case, "steady", False) and not replayed:
            raise CaseError("the last step did not replay a plan")
        if offload == "required" and budget <= BUDGET_MB and not offloaded:
            raise CaseError("nothing was offloaded in any step")
        if offload == "forbidden" and offloaded:
            raise CaseError(f"offloaded {offloaded} bytes, expected none")


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return [case for name, case in vars(module).items() if name.startswith("case_")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-k", default="", metavar="NAME", help="part of a case's name")
    parser.add_argument("--planner", nargs="+", default=[None], metavar="NAME")
    parser.add_argument(
        "--budget-mb", type=int, nargs="+", default=[BUDGET_MB], metavar="N"
    )
    parser.add_argument(
        "--roomy", action="store_true", help="also try a budget that everything fits"
    )
    parser.add_argument("-v", action="store_true", help="show passes and tracebacks")
    args = parser.parse_args()

    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        HF_HUB_OFFLINE="1",
    )
    cases = [c for path in args.files for c in load(path) if args.k in c.__name__]
    settings = list(itertools.product(args.planner, args.budget_mb))
    # When everything fits, every planner gives the same empty plan.
    settings += [(None, EVERYTHING_FITS_MB)] if args.roomy else []
    # A collection in a child would copy all of this process's pages.
    gc.freeze()
    failed = 0
    for case in cases:
        started = time.monotonic()
        try:
            check(case, settings, args.v)
        except CaseError as error:
            failed += 1
            print(f"FAIL {case.__name__}: {error}", flush=True)
        else:
            if args.v:
                print(
                    f"ok {case.__name__} {time.monotonic() - started:.1f}s", flush=True
                )
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
