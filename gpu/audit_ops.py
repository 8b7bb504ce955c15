"""Audit the operators that may be rerun on this device, and those that only a GPU has.

It fails if a listed operator is unsafe here. It names the others that could be listed.
"""

import argparse
import contextlib
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from torch.nn import attention, functional

HERE = Path(__file__).resolve().parent
# A bundle has the audit and its list beside this file.
sys.path.append(str(HERE.parent / "tests"))

from audit import allow_list, op_info, own_samples  # noqa: E402
from audit.rerun import Auditor  # noqa: E402

# cuDNN's convolutions are not here: they run inside aten::convolution, which is listed.
CANDIDATES = [
    "aten::_fused_rms_norm",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_flash_attention",
    "aten::cudnn_batch_norm",
]
# Unless the audit objects to this, its poison does not reach new tensors.
CONTROL = "aten::empty_like"


def fused_attention(dtype: torch.dtype) -> None:
    backends = attention.SDPBackend
    for backend in (
        backends.FLASH_ATTENTION,
        backends.EFFICIENT_ATTENTION,
        backends.CUDNN_ATTENTION,
    ):
        for length, dropout in ((256, 0.0), (197, 0.0), (256, 0.1)):
            query = torch.randn(2, length, 4, 64, dtype=dtype, requires_grad=True)
            inputs = [query.transpose(1, 2)] * 3
            # Not every backend takes every dtype, or runs on every GPU.
            with attention.sdpa_kernel(backend), contextlib.suppress(RuntimeError):
                functional.scaled_dot_product_attention(
                    *inputs, dropout_p=dropout, is_causal=True
                )


def fill_the_allocators_cache() -> None:
    """Only cached blocks are poisoned, so both pools need room for any result."""
    sizes = [2**28, *[2**20] * 32]
    _ = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]


def audit(names: list[str], device: str) -> Auditor:
    auditor = Auditor(names)
    for dtype in (torch.float32, torch.bfloat16):
        for call in op_info.calls(names, dtype, device):
            with auditor, contextlib.suppress(RuntimeError):
                call()
        for program in (*own_samples.PROGRAMS, fused_attention):
            try:
                with torch.device(device), auditor:
                    program(dtype)
            except RuntimeError as error:
                print(f"{program.__name__} stopped early in {dtype}: {error}")
    return auditor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all that are listed")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "."))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if args.device == "cuda":
        fill_the_allocators_cache()

    bundled = HERE / allow_list.PATH.name
    listed = args.names or allow_list.listed(
        bundled if bundled.exists() else allow_list.PATH
    )
    auditor = audit([*listed, *CANDIDATES, CONTROL], args.device)
    sampled = {name for name, dtypes in auditor.dtypes.items() if dtypes}

    def objections(name: str) -> list[str]:
        found = [*auditor.faults[name], allow_list.schema_fault(name, "CUDA")]
        if varying := auditor.varying_results[name]:
            found.append(f"the results that vary are {sorted(varying)}")
        return sorted(filter(None, found))

    def unsafe(names: list[str]) -> dict[str, list[str]]:
        return {name: found for name in names if (found := objections(name))}

    report = {
        "poison_works": bool(auditor.faults[CONTROL]),
        "listed_but_unsafe": unsafe(listed),
        "could_be_listed": sorted(sampled & set(CANDIDATES) - set(unsafe(CANDIDATES))),
        "cannot_be_listed": unsafe(CANDIDATES),
        "got_no_sample": sorted({*listed, *CANDIDATES} - sampled),
    }
    print(text := json.dumps(report, indent=2))
    print(f"Audited {len(sampled)} operators.")
    (args.out / "audit.json").write_text(text)
    sys.exit(bool(report["listed_but_unsafe"]) or not report["poison_works"])


if __name__ == "__main__":
    main()
