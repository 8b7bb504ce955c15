"""Measure whole training iterations under max_memory, and judge them against targets.

    python benchmarks/whole.py [--only wide-llama lora] [--threads 1 2] [--rounds 6]
                               [--deepspeed]

An iteration is forward, backward, gradient clipping, AdamW and zero_grad. The session
is made before the model, so the peak covers building it too. Peak is the growth of
resident memory over the process after its imports, and a share is a part of the plain
program's. Variants take turns, each in its own process, as in yardstick.py.

The bound is the least time that the disk allows. Forward and backward can hide their
copies. But whatever clipping and AdamW need beyond the limit must be read while they
run, and whatever they change beyond it must be written.
"""

import argparse
import contextlib
import ctypes
import functools
import mmap
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
import zero3
from apart import Apart
from workloads import Workload, small_llama
from yardstick import (
    KEEP_FREED_MEMORY,
    MIB,
    RETURN_FREED_MEMORY,
    UNTIMED_ROUNDS,
    Row,
    positive,
    status_mib,
)

PEAK_TOLERANCE = 1.02
HUGE_PAGE = 2 * MIB
# In place of a limit.
PLAIN, DEEPSPEED = 0, -1
LINE = "{:11} {:>7} {:>6} {:>6} {:>6} {:>8} {:>6} {:>6} {:>6} {:>6} {:>7} {:>6}  {}"
HEADINGS = "workload threads share limit peak seconds ratio bound target read written"


def wide_llama() -> Workload:
    return small_llama(width=768, depth=12, length=256, batch_size=4)


def with_lora(workload: Workload) -> Workload:
    import peft

    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    workload.model = peft.get_peft_model(workload.model, config)
    return workload


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "wide-llama": wide_llama,
    "lora": lambda: with_lora(wide_llama()),
    "quick": lambda: small_llama(width=512, depth=6, length=64, batch_size=2),
}
# The time allowed, against plain, at each share.
TARGETS = {"wide-llama": {0.5: 1.10, 0.25: 1.20, 0.1: 1.35}, "lora": {0.25: 1.10}}


@dataclass(frozen=True)
class Iteration:
    """What one iteration measured. The peak covers all before it too."""

    seconds: float
    update_seconds: float
    peak_mib: float
    trained_mib: float
    bits: str
    read_mib: float = 0
    written_mib: float = 0
    stall_seconds: float = 0


def iterate(
    workload: Workload, optimizer: torch.optim.Optimizer, scope: Any
) -> tuple[float, float, str]:
    """Give its time, the part of that after backward, and the bits of its results."""
    started = time.perf_counter()
    with scope:
        loss = workload.model(**workload.batch(workload.batch_size)).loss
        loss.backward()
    update_started = time.perf_counter()
    norm = torch.nn.utils.clip_grad_norm_(workload.model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    ended = time.perf_counter()
    bits = f"{loss.item().hex()} {norm.item().hex()}"
    return ended - started, ended - update_started, bits


Iterations = Generator[Iteration, None, None]


def session_figures(scope: Any) -> Row:
    stats = scope.stats()
    return {
        "read_mib": (stats.state_read_bytes + stats.offloaded_bytes) / MIB,
        "written_mib": (stats.state_written_bytes + stats.offloaded_bytes) / MIB,
        "stall_seconds": stats.state_stall_seconds + stats.stall_seconds,
    }


def iterations_of(name: str, limit_mib: int, threads: int) -> Iterations:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(threads)
    scope: Any = contextlib.nullcontext()
    # This loads the code that every variant needs.
    tiny = small_llama(width=32, depth=1, length=8, batch_size=1)
    tiny = with_lora(tiny) if name == "lora" else tiny
    iterate(tiny, torch.optim.AdamW(tiny.model.parameters()), scope)
    if limit_mib == DEEPSPEED:
        yield from deepspeeds_iterations(name)
    before = status_mib("VmRSS")
    if limit_mib:
        from ebbtide import OffloadConfig, OffloadSession

        scope = OffloadSession(OffloadConfig(max_memory=int(before + limit_mib) * MIB))
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    trained = [it for it in workload.model.train().parameters() if it.requires_grad]
    trained_mib = sum(weight.nbytes for weight in trained) / MIB
    optimizer = torch.optim.AdamW(trained)
    while True:
        seconds, update, bits = iterate(workload, optimizer, scope)
        peak = status_mib("VmHWM") - before
        moved = session_figures(scope) if limit_mib else {}
        yield Iteration(seconds, update, peak, trained_mib, bits, **moved)


def deepspeeds_iterations(name: str) -> Iterations:
    """Its peak leaves out its own code, and the building of the model."""
    os.dup2(2, 1)  # It logs to standard output.
    with tempfile.TemporaryDirectory() as folder:
        small = small_llama(width=32, depth=1, length=8, batch_size=1)
        zero3.engine_for(small.model, 1, f"{folder}/small")
        before = status_mib("VmRSS")
        workload = WORKLOADS[name]()
        engine = zero3.engine_for(workload.model.train(), workload.batch_size, folder)
        Path("/proc/self/clear_refs").write_text("5")
        while True:
            started = time.perf_counter()
            engine.backward(engine(**workload.batch(workload.batch_size)).loss)
            engine.step()
            seconds, peak = time.perf_counter() - started, status_mib("VmHWM") - before
            yield Iteration(seconds, 0, peak, 0, bits="its own")


class Worker:
    """One variant's process and what it has measured so far."""

    def __init__(self, name: str, limit: int, threads: int, env: dict[str, str]):
        iterations = functools.partial(iterations_of, name, limit, threads)
        self.process = Apart(iterations, {"CUDA_VISIBLE_DEVICES": ""} | env)
        self.limit_mib = limit
        self.iterations: list[Iteration] = []

    def step(self) -> None:
        self.iterations.append(self.process.measure())

    def median(self, field: str) -> float:
        timed = self.iterations[UNTIMED_ROUNDS:]
        return float(statistics.median(getattr(it, field) for it in timed))


def disk_speeds(mib: int = 1024, piece: int = 8 * MIB) -> tuple[float, float]:
    """The MiB a second that the temporary folder reads and writes with direct I/O."""
    # Huge pages make far fewer requests of the disk, and ebbtide's blocks have them.
    memory = mmap.mmap(-1, piece + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % HUGE_PAGE
    buffer = memoryview(memory)[start : start + piece]
    buffer[:] = os.urandom(piece)
    file = os.open(tempfile.gettempdir(), os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)

    def speed(transfer: Callable[..., int]) -> float:
        started = time.perf_counter()
        for offset in range(0, mib * MIB, piece):
            transfer(file, [buffer], offset)
        return mib / (time.perf_counter() - started)

    try:
        writes = max(speed(os.pwritev) for _ in range(3))
        return max(speed(os.preadv) for _ in range(3)), writes
    finally:
        os.close(file)


def bound(plain: Worker, limit_mib: int, speeds: tuple[float, float]) -> float:
    weights = plain.iterations[0].trained_mib
    # Gradients that do not fit are read for their norm, to be scaled, and by AdamW.
    spilled_gradients = max(0, weights - limit_mib)
    read = max(0, 4 * weights - limit_mib) + 2 * spilled_gradients
    written = max(0, 3 * weights - limit_mib) + spilled_gradients
    exposed = max(read / speeds[0], written / speeds[1])
    added = max(0, exposed - plain.median("update_seconds"))
    return 1 + added / plain.median("seconds")


def lean_peak(name: str, peer: int, threads: int) -> float:
    lean = Worker(name, peer, threads, RETURN_FREED_MEMORY)
    lean.step()
    lean.step()  # Only the second has the optimizer's state beside its activations.
    lean.process.close()
    return lean.iterations[-1].peak_mib


def compare(
    name: str,
    shares: list[float],
    rounds: int,
    threads: int,
    speeds: tuple[float, float],
    with_deepspeed: bool = False,
) -> list[Row]:
    """Give a row for the plain program, one for each share, and one for DeepSpeed."""
    peers = [PLAIN, DEEPSPEED] if with_deepspeed else [PLAIN]
    lean_peaks = {peer: lean_peak(name, peer, threads) for peer in peers}
    plain_peak = lean_peaks[PLAIN]
    plain = Worker(name, PLAIN, threads, KEEP_FREED_MEMORY)
    ours = [Worker(name, int(share * plain_peak), threads, {}) for share in shares]
    if with_deepspeed:
        ours.append(Worker(name, DEEPSPEED, threads, KEEP_FREED_MEMORY))
    for _ in range(UNTIMED_ROUNDS + rounds):
        for worker in [plain, *ours]:
            worker.step()

    def row(worker: Worker) -> Row:
        worker.process.close()
        pairs = list(zip(worker.iterations, plain.iterations, strict=True))
        ratios = [a.seconds / b.seconds for a, b in pairs[UNTIMED_ROUNDS:]]
        is_plain = worker is plain
        return {
            "limit_mib": worker.limit_mib,
            "peak_mib": lean_peaks.get(
                worker.limit_mib, worker.iterations[-1].peak_mib
            ),
            "time_ratio": statistics.median(ratios),
            "bound": 1 if is_plain else bound(plain, worker.limit_mib, speeds),
            "same_bits": all(a.bits == b.bits for a, b in pairs),
            **{
                field: worker.median(field)
                for field in ("seconds", "read_mib", "written_mib", "stall_seconds")
            },
        }

    return [row(worker) for worker in [plain, *ours]]


def misses(row: Row, time_ratio: float) -> list[str]:
    met = {
        "bits": row["same_bits"],
        "peak": row["peak_mib"] <= PEAK_TOLERANCE * row["limit_mib"],
        "time": row["time_ratio"] <= time_ratio,
    }
    return [name for name, is_met in met.items() if not is_met]


def judge(
    name: str, threads: int, speeds: tuple[float, float], args: argparse.Namespace
) -> bool:
    targets = TARGETS[name]
    plain, *rows = compare(
        name, list(targets), args.rounds, threads, speeds, args.deepspeed
    )
    cells = ["plain", "", f"{plain['peak_mib']:.0f}", f"{plain['seconds']:.2f}"]
    print(LINE.format(name, threads, *cells, *[""] * 7).rstrip())
    if args.deepspeed:
        peer = rows.pop()
        cells = ["zero3", "", f"{peer['peak_mib']:.0f}", f"{peer['seconds']:.2f}"]
        cells += [f"{peer['time_ratio']:.2f}", *[""] * 6]
        print(LINE.format(name, threads, *cells).rstrip())
    for (share, target), row in zip(targets.items(), rows, strict=True):
        missed = misses(row, target)
        cells = [f"{share:.0%}", row["limit_mib"], f"{row['peak_mib']:.0f}"]
        cells += [f"{row[it]:.2f}" for it in ("seconds", "time_ratio", "bound")]
        cells += [f"{target:.2f}", f"{row['read_mib']:.0f}"]
        cells += [f"{row['written_mib']:.0f}", f"{row['stall_seconds']:.2f}"]
        verdict = f"MISSED {', '.join(missed)}" if missed else "met"
        print(LINE.format(name, threads, *cells, verdict), flush=True)
    return not any(map(misses, rows, targets.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=TARGETS, default=list(TARGETS))
    every_core = len(os.sched_getaffinity(0))
    parser.add_argument(
        "--threads", type=positive, nargs="+", default=sorted({1, every_core})
    )
    parser.add_argument("--rounds", type=positive, default=6, help="timed iterations")
    parser.add_argument("--deepspeed", action="store_true", help="see zero3.py")
    args = parser.parse_args()
    speeds = disk_speeds()
    print("The disk reads {:.0f} MiB a second, and writes {:.0f}.".format(*speeds))
    print("Memory is in MiB. Ratio and bound are times against plain.")
    print(LINE.format(*HEADINGS.split(), "stall", "verdict"), flush=True)
    cases = [(name, threads) for threads in args.threads for name in args.only]
    if not all([judge(name, threads, speeds, args) for name, threads in cases]):
        sys.exit("Targets were missed.")


if __name__ == "__main__":
    main()
