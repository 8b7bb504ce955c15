"""Run ebbtide's GPU tests and benchmarks. It needs torch, NumPy, g++ and no network.

parts (all of them, unless some are named):
  machine       the driver, the memory limits and the link's speed
  checks        gradients, bytes moved, peak memory and mishaps, from Python
  expandable    the same, with the allocator's expandable segments
  malloc-async  the same, with the cudaMallocAsync allocator
  processes     first calls, interpreter exit, and two GPUs if there are two
  tier          the CUDA tier alone, from Rust
  tch           gradients and bytes moved, from Rust through tch
  audit         which operators are safe to rerun on this GPU
  llama         time and memory of a 1B Llama, beside plain PyTorch and five peers
  llama-chunked the same, with a chunked loss
  vit           the same, for ViT-L

Each part is stopped after ten minutes, and keeps what it has measured by then.
Arguments after `--` go to the parts, as in `run.py checks -- -k stream`.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
WORKLOADS = ("llama", "llama-chunked", "vit")


@dataclass(frozen=True)
class Part:
    """A program to run, and what it prints when it really did something."""

    command: list[str | Path]
    evidence: str
    env: dict[str, str] = field(default_factory=dict)


def parts_for(device: str, out: Path) -> dict[str, Part]:
    def python(script: str, *arguments: str | Path) -> list[str | Path]:
        return [sys.executable, HERE / script, "--device", device, *arguments]

    def checks(**env: str) -> Part:
        return Part([sys.executable, HERE / "checks.py"], r"Ran [1-9]\d* test", env)

    def rust(name: str, *selection: str) -> Part:
        libraries = [f"{torch.__path__[0]}/lib", os.environ.get("LD_LIBRARY_PATH")]
        return Part(
            [HERE / "bin" / name, *selection, "--test-threads=1", "--nocapture"],
            r"test result: ok\. [1-9]",
            {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))},
        )

    anywhere = {
        "processes": Part(python("processes.py"), r"\.\.\. ok"),
        "audit": Part(
            python("audit_ops.py", "--out", out),
            r"Audited [1-9]",
            # glibc's cache of small blocks bypasses malloc's poison.
            {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"},
        ),
    }
    for name in WORKLOADS:
        command = python("benchmark.py", name, "--out", out)
        anywhere[name] = Part(command, "met: identical gradients")
    machine = Part(python("machine.py", "--out", out), "ram_bytes")
    if device == "cpu":
        return {"machine": machine, "tch": rust("tch"), **anywhere}
    return {
        "machine": machine,
        "checks": checks(),
        "expandable": checks(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"),
        "malloc-async": checks(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"),
        "tier": rust("tier", "--ignored"),
        "tch": rust("tch", "--ignored"),
        **anywhere,
    }


def stop(process: subprocess.Popen) -> None:
    """End a part, and the processes that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(part: Part, extra: list[str], log: Path, limit_seconds: float) -> bool:
    """Run one part, show and log its output, and return whether it passed."""
    try:
        process = subprocess.Popen(
            [*part.command, *extra],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
            env=os.environ | {"PYTHONFAULTHANDLER": "1"} | part.env,
        )
    except OSError as error:
        print(
            f"{error}; run this from the folder that `cargo xtask gpu-bundle` writes."
        )
        return False
    timer = threading.Timer(limit_seconds, stop, [process])
    timer.start()
    try:
        with log.open("w", buffering=1) as file:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                file.write(line)
        process.wait()
    finally:
        timer.cancel()
        stop(process)
    if process.returncode == -signal.SIGKILL:
        print(f"It was killed: it ran out of RAM, or over --limit {limit_seconds:g}.")
    # A filter that matches no test succeeds too.
    return process.returncode == 0 and bool(re.search(part.evidence, log.read_text()))


def describe_machine(device: str) -> dict[str, str | None]:
    return {
        "python": sys.version.split()[0],
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses at a tiny size; CUDA_VISIBLE_DEVICES chooses a GPU",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=os.environ.get("OUT", "target/gpu-results"),
        help="the folder for logs and JSON (default: $OUT, or target/gpu-results)",
    )
    parser.add_argument("--limit", type=float, default=600, help="seconds for a part")
    words = [*sys.argv[1:], "--"]
    args = parser.parse_args(words[: words.index("--")])
    extra = words[words.index("--") + 1 : -1]

    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch sees no CUDA GPU, so no GPU test ran. --device cpu rehearses.")
    parts = parts_for(args.device, args.out)
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"no part {unknown[0]!r} on {args.device}: use {', '.join(parts)}")

    machine = describe_machine(args.device)
    print(json.dumps(machine))
    args.out.mkdir(parents=True, exist_ok=True)
    summary_file = args.out / "summary.json"
    summary_file.unlink(missing_ok=True)  # An older pass must not outlive a crash.
    results = {}
    for name in args.parts or parts:
        print(f"\n==> {name}", flush=True)
        started, figures = time.perf_counter(), args.out / f"{name}.json"
        figures.unlink(missing_ok=True)
        passed = run(parts[name], extra, args.out / f"{name}.log", args.limit)
        results[name] = {"ok": passed, "seconds": round(time.perf_counter() - started)}
        if figures.exists():
            results[name]["figures"] = json.loads(figures.read_text())

    failed = [name for name, result in results.items() if not result["ok"]]
    summary = machine | {"passed_on_gpu": on_gpu and not failed, "parts": results}
    summary_file.write_text(json.dumps(summary, indent=2))
    if failed:
        sys.exit(f"\nFAILED: {', '.join(failed)}. The logs are in {args.out}.")
    if on_gpu:
        print(f"\nPassed on {machine['gpu']}: {', '.join(results)}.")
    else:
        print(f"\nRehearsed on the CPU: {', '.join(results)}. Nothing ran on a GPU.")


if __name__ == "__main__":
    main()
