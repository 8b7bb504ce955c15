"""Run ebbtide's GPU tests and benchmark. It needs torch and g++, and no network.

parts (all of them, unless some are named):
  checks        gradients, bytes moved and peak memory, from Python
  expandable    the same, with the allocator's expandable segments
  malloc-async  the same, with the cudaMallocAsync allocator
  tier          the CUDA tier alone, from Rust
  tch           gradients and bytes moved, from Rust through tch
  benchmark     time and memory beside plain, checkpointing and save_on_cpu

Arguments after `--` go to the parts, as in `run.py checks -- -k stream`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Part:
    """A program to run, and what it prints when it really did something."""

    command: list[str | Path]
    evidence: str
    env: dict[str, str] = field(default_factory=dict)


def parts_for(device: str, out: Path) -> dict[str, Part]:
    def python(script: str) -> list[str | Path]:
        return [sys.executable, HERE / script, "--device", device]

    def checks(**env: str) -> Part:
        return Part(python("checks.py"), r"Ran [1-9]\d* test", env)

    def rust(name: str, *selection: str) -> Part:
        libraries = [f"{torch.__path__[0]}/lib", os.environ.get("LD_LIBRARY_PATH")]
        return Part(
            [HERE / "bin" / name, *selection, "--test-threads=1", "--nocapture"],
            r"test result: ok\. [1-9]",
            {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries))},
        )

    benchmark = Part([*python("benchmark.py"), "--out", out], r"plain +\d")
    if device == "cpu":
        return {"checks": checks(), "tch": rust("tch"), "benchmark": benchmark}
    return {
        "checks": checks(),
        "expandable": checks(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"),
        "malloc-async": checks(PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync"),
        "tier": rust("tier", "--ignored"),
        "tch": rust("tch", "--ignored"),
        "benchmark": benchmark,
    }


def run(part: Part, extra: list[str], log: Path) -> bool:
    """Run one part, show and log its output, and return whether it passed."""
    try:
        process = subprocess.Popen(
            [*part.command, *extra],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=os.environ | {"PYTHONFAULTHANDLER": "1"} | part.env,
        )
    except OSError as error:
        print(
            f"{error}; run this from the folder that `cargo xtask gpu-bundle` writes."
        )
        return False
    with process, log.open("w", buffering=1) as file:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            file.write(line)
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
        started = time.perf_counter()
        passed = run(parts[name], extra, args.out / f"{name}.log")
        results[name] = {"ok": passed, "seconds": round(time.perf_counter() - started)}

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
