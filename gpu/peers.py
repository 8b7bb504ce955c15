"""The other ways to save activation memory.

Each prepares a model's blocks, and may give a context to run the step in.
"""

import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

aten = torch.ops.aten
COSTLY_OPS = [
    aten.mm.default,
    aten.addmm.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]


def checkpointed(model: nn.Module, **options) -> None:
    for block in model.blocks:
        block.forward = functools.partial(
            checkpoint, block.forward, use_reentrant=False, **options
        )


def selectively_checkpointed(model: nn.Module) -> None:
    contexts = functools.partial(create_selective_checkpoint_contexts, COSTLY_OPS)
    checkpointed(model, context_fn=contexts)


def saved_on_cpu(model: nn.Module) -> torch.autograd.graph.save_on_cpu:
    return torch.autograd.graph.save_on_cpu(pin_memory=is_on_gpu(model))


def compiled(model: nn.Module, budget: float) -> None:
    """The blocks share one graph, so compiling takes no longer than for one."""
    from torch._functorch import config

    config.activation_memory_budget = budget
    # A rehearsal needs the partitioner, but not the minutes that Inductor's C++ takes.
    backend = "inductor" if is_on_gpu(model) else "aot_eager_decomp_partition"
    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True, dynamic=False)


def is_on_gpu(model: nn.Module) -> bool:
    return next(model.parameters()).is_cuda


PEERS = {
    "checkpoint": checkpointed,
    "selective": selectively_checkpointed,
    "save_on_cpu": saved_on_cpu,
    "compile 0.5": functools.partial(compiled, budget=0.5),
    "compile 0.25": functools.partial(compiled, budget=0.25),
}
