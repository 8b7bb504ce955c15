"""Measure a training step's peak memory and time, with and without ebbtide, on CPU.

    python benchmarks/yardstick.py llama --shares 0.5 0.25 [--planner NAME]

Every variant lives in its own process and they take turns, so a change in the
machine's load hits them all. Peak is growth of resident memory over a model whose
gradients already exist (with --set-to-none, one that has none), from the very first
step. Plain PyTorch and checkpointing are shown at their best: peak with an allocator
that returns freed memory, time with one that keeps it. ebbtide gets one process and no
allocator settings.

Plain against plain agrees within 3% after 20 rounds of llama or 200 of dispatch-bound.
Six rounds of llama can be 8% off.
"""

import argparse
import contextlib
import ctypes
import functools
import hashlib
import itertools
import json
import runpy
import statistics
import sys
import time
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from apart import Apart
from torch.utils.checkpoint import checkpoint
from tqdm import trange
from workloads import WORKLOADS, Workload

MIB = 2**20
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
UNTIMED_ROUNDS = 3
MANY_ROUNDS = 100
EVERY_BLOCK = sys.maxsize

Row = dict[str, Any]


@dataclass(frozen=True)
class Variant:
    """What one process runs. It uses ebbtide when it has a budget."""

    workload: str
    set_to_none: bool
    checkpointed_blocks: int = 0
    budget_mib: int | None = None
    planner: str | None = None
    finds_steps: bool = False


@dataclass(frozen=True)
class Step:
    """What one step measured. The peak covers the steps before it too."""

    seconds: float
    thread_seconds: float
    peak_mib: float
    gradient_mib: float
    digest: str
    session: Row


def status_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(s.split()[1]) for s in lines if s.startswith(f"{field}:")) / 1024


def load_workload(spec: str) -> Workload:
    path, _, name = spec.rpartition(":")
    known = runpy.run_path(path)["WORKLOADS"] if path else WORKLOADS
    if name not in known:
        sys.exit(f"There is no workload {name!r}; choose from {', '.join(known)}.")
    return known[name]()


def make_scope(variant: Variant, workload: Workload) -> Any:
    for block in workload.blocks[: variant.checkpointed_blocks]:
        # Around the compiler, not inside it, which would change the gradients' bits.
        entry = "_compiled_call_impl" if block._compiled_call_impl else "forward"
        call = getattr(block, entry)
        setattr(block, entry, functools.partial(checkpoint, call, use_reentrant=False))
    if variant.budget_mib is None:
        return contextlib.nullcontext()
    from ebbtide import OffloadConfig, OffloadSession, enable

    config = OffloadConfig(variant.budget_mib, planner=variant.planner)
    if variant.finds_steps:
        return enable(config)
    return OffloadSession(
        config, model=workload.model if workload.offers_blocks else None
    )


def session_columns(stats: Any) -> Row:
    return {
        "offloaded_mib": round(stats.offloaded_bytes / MIB, 1),
        "recomputed_mib": round(stats.recomputed_bytes / MIB, 1),
        "predicted_seconds": round(stats.predicted_seconds, 4),
        "floor_mib": round(stats.floor_bytes / MIB, 1),
        "stall_seconds": round(stats.stall_seconds, 4),
        "replayed": stats.replayed,
        "replans": stats.replans,
    }


def steps_of(variant: Variant) -> Generator[Step, None, None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload = load_workload(variant.workload)
    model = workload.model.train()
    for weight in model.parameters():
        weight.data = weight.data.clone()  # Loaded weights may be file mappings.
    model(**workload.batch(workload.first_batch_size)).loss.backward()
    trained = [weight for weight in model.parameters() if weight.grad is not None]
    gradient_mib = sum(weight.nbytes for weight in trained) / MIB
    model.zero_grad(set_to_none=variant.set_to_none)
    scope = make_scope(variant, workload)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status_mib("VmRSS")
    for seed in itertools.count():
        torch.manual_seed(seed)
        batch = workload.batch(workload.batch_size)
        model.zero_grad(set_to_none=variant.set_to_none)
        started, thread_started = time.perf_counter(), time.thread_time()
        with contextlib.nullcontext() if variant.finds_steps else scope:
            model(**batch).loss.backward()
        seconds = time.perf_counter() - started
        thread_seconds = time.thread_time() - thread_started
        peak = status_mib("VmHWM") - before
        digest = hashlib.sha256()
        for weight in trained:
            digest.update(weight.grad.contiguous().numpy().data)
        session = session_columns(scope.stats()) if variant.budget_mib else {}
        yield Step(
            seconds, thread_seconds, peak, gradient_mib, digest.hexdigest(), session
        )


class Worker:
    """One variant's process and what it has measured so far."""

    def __init__(self, variant: Variant, env: dict[str, str]) -> None:
        self.process = Apart(functools.partial(steps_of, variant), env)
        self.variant = variant
        self.steps: list[Step] = []

    def step(self) -> None:
        self.steps.append(self.process.measure())

    @property
    def seconds(self) -> list[float]:
        return [step.seconds for step in self.steps[UNTIMED_ROUNDS:]]

    @property
    def digests(self) -> list[str]:
        return [step.digest for step in self.steps]

    def time_ratio(self, plain: "Worker") -> float:
        """Best against best is steadier for few rounds, the median pair for many."""
        if len(self.seconds) < MANY_ROUNDS:
            return min(self.seconds) / min(plain.seconds)
        return self.median_ratio(plain)

    def median_ratio(self, plain: "Worker") -> float:
        pairs = zip(self.seconds, plain.seconds, strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)

    def row(self, plain: "Worker", peak_mib: float | None) -> Row:
        """Summarize the run. ebbtide's columns describe its last step."""
        last = self.steps[-1]
        return {
            "budget_mib": self.variant.budget_mib,
            "peak_mib": round(last.peak_mib if peak_mib is None else peak_mib),
            "gradient_mib": round(last.gradient_mib, 1),
            "seconds": round(min(self.seconds), 4),
            "thread_seconds": round(min(it.thread_seconds for it in self.steps), 5),
            "time_ratio": round(self.time_ratio(plain), 3),
            "median_ratio": round(self.median_ratio(plain), 3),
            "same_gradients": self.digests == plain.digests,
            **last.session,
        }


def lowest_peak_mib(variant: Variant) -> float:
    worker = Worker(variant, RETURN_FREED_MEMORY)
    worker.step()
    worker.process.close()
    return worker.steps[0].peak_mib


def take_turns(workers: list[Worker], rounds: int) -> None:
    name = workers[0].variant.workload
    for _ in trange(UNTIMED_ROUNDS + rounds, desc=name, leave=False, disable=None):
        for worker in workers:
            worker.step()
    for worker in workers:
        worker.process.close()


def compare(
    workload: str,
    shares: list[float],
    rounds: int,
    planner: str | None = None,
    set_to_none: bool = False,
    found_steps: bool = False,
) -> dict[str, Row]:
    """Return a row for each variant; a share is a budget over the plain peak."""
    variant = functools.partial(Variant, workload, set_to_none)
    peers = {"plain": variant(), "checkpoint": variant(EVERY_BLOCK)}
    peaks = {name: lowest_peak_mib(peer) for name, peer in peers.items()}
    workers = {name: Worker(peer, KEEP_FREED_MEMORY) for name, peer in peers.items()}
    for share in shares:
        budget = max(1, int(share * peaks["plain"]))
        ours = variant(budget_mib=budget, planner=planner)
        workers[f"ebbtide {share}"] = Worker(ours, {})
        if found_steps:
            workers[f"enable {share}"] = Worker(replace(ours, finds_steps=True), {})
    take_turns(list(workers.values()), rounds)
    return {
        name: worker.row(workers["plain"], peaks.get(name))
        for name, worker in workers.items()
    }


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{number} is too few; give 1 or more")
    return number


def common_options() -> argparse.ArgumentParser:
    """The options that targets.py takes too."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--planner", help="by default, ebbtide's own choice")
    parser.add_argument(
        "--set-to-none",
        action="store_true",
        help="free the gradients before each step, so that the peak includes them",
    )
    return parser


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], parents=[common_options()]
    )
    parser.add_argument("workload", help=f"{', '.join(WORKLOADS)}, or FILE:NAME")
    parser.add_argument(
        "--shares",
        type=float,
        nargs="*",
        default=[0.5, 0.25],
        help="budgets, as shares of the plain peak",
    )
    parser.add_argument("--rounds", type=positive, default=20, help="timed steps")
    parser.add_argument(
        "--enable",
        action="store_true",
        help="also measure ebbtide.enable, which finds the steps itself",
    )
    args = parser.parse_args()
    rows = compare(
        args.workload,
        args.shares,
        args.rounds,
        args.planner,
        args.set_to_none,
        args.enable,
    )
    for name, row in rows.items():
        print(f"{name:14}", json.dumps(row))


if __name__ == "__main__":
    main()
