"""Measures one way of running one model's step. Give each call a process to itself."""

import contextlib
import dataclasses
import hashlib
import os
import statistics
import time
from typing import Any

import llama
import torch
import vit
from devices import MIB, open_device
from peers import PEERS

from ebbtide import OffloadConfig, OffloadSession

# A model, its shape on a GPU, and its shape in a rehearsal.
WORKLOADS = {
    "llama": (llama.Llama, llama.Shape(), llama.TINY),
    "llama-chunked": (
        llama.Llama,
        llama.Shape(loss_chunks=16),
        dataclasses.replace(llama.TINY, loss_chunks=2),
    ),
    "vit": (vit.VisionTransformer, vit.Shape(), vit.TINY),
}


@dataclasses.dataclass(frozen=True)
class Setting:
    """What all variants share."""

    workload: str
    device: str
    planner: str | None
    untimed_steps: int
    timed_steps: int

    @property
    def shape(self) -> Any:
        _, full, tiny = WORKLOADS[self.workload]
        return tiny if self.device == "cpu" else full


@dataclasses.dataclass(frozen=True)
class Variant:
    """ebbtide if it has a budget, a peer if it has one's name, and otherwise plain."""

    name: str
    budget_mib: float | None = None
    deterministic: bool = False


def gradient_digest(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.grad.flatten().view(torch.uint8).cpu().numpy())
    return digest.hexdigest()


def scope_for(variant: Variant, model: torch.nn.Module, setting: Setting) -> Any:
    if variant.budget_mib is not None:
        options = {"planner": setting.planner, "device": setting.device}
        return OffloadSession(OffloadConfig(variant.budget_mib, **options))
    prepare = PEERS.get(variant.name, lambda _: None)
    return prepare(model) or contextlib.nullcontext()


def session_figures(session: OffloadSession) -> dict[str, Any]:
    stats = session.stats()
    return {
        "offloaded_mib": stats.offloaded_bytes / MIB,
        "recomputed_mib": stats.recomputed_bytes / MIB,
        "floor_mib": stats.floor_bytes / MIB,
        "stall_seconds": stats.stall_seconds,
        "predicted_seconds": stats.predicted_seconds,
        "replayed": stats.replayed,
        "replans": stats.replans,
    }


def measure(variant: Variant, setting: Setting) -> dict[str, Any]:
    if variant.deterministic:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    device = open_device(setting.device)
    torch.manual_seed(0)
    with torch.device(setting.device):
        model = WORKLOADS[setting.workload][0](setting.shape).to(device.dtype)
    # Gradients and cuBLAS's workspaces exist from here on, and count for nobody.
    model(*(tensor[:1] for tensor in model.batch())).backward()
    scope = scope_for(variant, model, setting)

    def run(steps: int) -> tuple[list[float], dict[str, float]]:
        device.reset_peaks()
        seconds = []
        for step in range(steps):
            torch.manual_seed(step)
            batch = model.batch()
            model.zero_grad(set_to_none=False)
            device.synchronize()
            started = time.perf_counter()
            with scope:
                model(*batch).backward()
            device.synchronize()
            seconds.append(time.perf_counter() - started)
        return seconds, device.peaks()

    early_seconds, early_peaks = run(setting.untimed_steps)
    seconds, peaks = run(setting.timed_steps)
    row = dataclasses.asdict(variant) | peaks
    row |= {
        "seconds": statistics.median(seconds),
        "every_step_seconds": early_seconds + seconds,
        "untimed_steps_peaks": early_peaks,
        "device": device.describe(),
    }
    if variant.deterministic:
        row["gradient_digest"] = gradient_digest(model)
    return row | (session_figures(scope) if variant.budget_mib is not None else {})
