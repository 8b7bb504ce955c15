"""Time a Llama-like training step: plain, checkpointed, save_on_cpu and with ebbtide.

Each variant has a process to itself. Peak is growth over a model whose gradients
exist, first step included. Seconds is the median step after the untimed ones.
"""

import argparse
import contextlib
import dataclasses
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from devices import MIB, open_device
from llama import Llama, Shape

GPU_SHAPE = Shape(width=2048, depth=16, length=2048, batch_size=4, vocabulary=8192)
CPU_SHAPE = Shape(width=64, depth=8, length=128, batch_size=8, vocabulary=64)
UNTIMED_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to run the step."""

    name: str
    budget_mib: int | None = None


def make_scope(variant: Variant, args: argparse.Namespace) -> Any:
    if variant.name == "save_on_cpu":
        return torch.autograd.graph.save_on_cpu(pin_memory=args.device != "cpu")
    if variant.budget_mib is None:
        return contextlib.nullcontext()
    from ebbtide import OffloadConfig, OffloadSession

    config = OffloadConfig(
        max_resident_activation_mb=variant.budget_mib,
        planner=args.planner,
        device=args.device,
    )
    return OffloadSession(config)


def measure(variant: Variant, shape: Shape, args: argparse.Namespace) -> dict[str, Any]:
    device = open_device(args.device)
    torch.manual_seed(0)
    with torch.device(device.name):
        model = Llama(shape, checkpointed=variant.name == "checkpoint")
    model.to(torch.bfloat16 if device.is_gpu else torch.float32)
    model(model.batch(0)[:1]).backward()
    scope = make_scope(variant, args)

    device.reset_peak()
    seconds = []
    for step in range(UNTIMED_STEPS + args.steps):
        batch = model.batch(step)
        model.zero_grad(set_to_none=False)
        device.synchronize()
        started = time.perf_counter()
        with scope:
            loss = model(batch)
            loss.backward()
        device.synchronize()
        seconds.append(time.perf_counter() - started)

    row = dataclasses.asdict(variant) | {
        "device": device.describe(),
        "peak_mib": round(device.peak_mib(), 1),
        "seconds": statistics.median(seconds[UNTIMED_STEPS:]),
        "every_step_seconds": seconds,
        "loss": loss.item(),
    }
    if variant.budget_mib is not None:
        stats = scope.stats()
        row |= {
            "offloaded_mib": round(stats.offloaded_bytes / MIB, 1),
            "stall_seconds": stats.stall_seconds,
            "replayed": stats.replayed,
            "replans": stats.replans,
        }
    return row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", help="cuda, cuda:N, or cpu for a tiny rehearsal")
    add("--out", type=Path, default=os.environ.get("OUT", "."), help="for the JSON")
    add("--shares", type=float, nargs="*", default=[0.75, 0.5, 0.25], help="budgets")
    add("--planner", help="by default, ebbtide's own choice")
    add("--steps", type=int, default=5, help="timed steps")
    for field in dataclasses.fields(Shape):
        add(f"--{field.name.replace('_', '-')}", type=int, help="of the model or batch")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    default = dataclasses.asdict(CPU_SHAPE if args.device == "cpu" else GPU_SHAPE)
    shape = Shape(**{key: getattr(args, key) or size for key, size in default.items()})
    rows: list[dict[str, Any]] = []
    report = {"torch": torch.__version__, "shape": vars(shape), "rows": rows}
    args.out.mkdir(parents=True, exist_ok=True)

    def run(variant: Variant) -> None:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(row := process.submit(measure, variant, shape, args).result())
        row["time_ratio"] = row["seconds"] / rows[0]["seconds"]
        print(
            f"{variant.name:14} {row['peak_mib']:9.0f} MiB {row['seconds']:8.3f} s "
            f"{row['time_ratio']:6.2f}x {row.get('offloaded_mib', '-'):>9} MiB moved",
            flush=True,
        )
        # Written after every row, so that a run that is cut short leaves its results.
        (args.out / "benchmark.json").write_text(json.dumps(report, indent=2))

    for peer in ("plain", "checkpoint", "save_on_cpu"):
        run(Variant(peer))
    for share in args.shares:
        run(Variant(f"ebbtide {share}", max(1, int(share * rows[0]["peak_mib"]))))


if __name__ == "__main__":
    main()
