"""Checkpoint and swap activations by hand, with the same gradients as before.

::

    for index, layer in enumerate(model.layers):
        model.layers[index] = checkpoint_wrapper(layer)

The names and signatures are those of HyperParallel's ``activation_memory``.
"""

from torch.utils.checkpoint import CheckpointError

from ._checkpoint import checkpoint, noop_context_fn
from ._compiling import create_native_selective_checkpoint_contexts, is_compiling
from ._links import SwapManager
from ._marks import swap_tensor_wrapper
from ._policy import CheckpointPolicy, ignore_sac_ops
from ._pool import PinnedMemoryPool
from ._runs import get_recompute_state, is_recomputing
from ._saved import base_check_fn, swapped_bytes
from ._scheduling import (
    clear_recompute_session,
    recompute_handle,
    recompute_handle_collector_ctx,
    recompute_session_ctx,
)
from ._selective import create_selective_checkpoint_contexts
from ._swap import AsyncSaveOnCpu, async_save_on_cpu, swap
from ._wrapper_base import ActivationWrapper, get_class_activation_wrapper
from ._wrappers import (
    CheckpointExcludeWrapper,
    CheckpointWrapper,
    SwapWrapper,
    checkpoint_exclude_wrapper,
    checkpoint_wrapper,
    ckpt_wrapper,
    swap_wrapper,
)

__all__ = [
    "ActivationWrapper",
    "AsyncSaveOnCpu",
    "CheckpointError",
    "CheckpointExcludeWrapper",
    "CheckpointPolicy",
    "CheckpointWrapper",
    "PinnedMemoryPool",
    "SwapManager",
    "SwapWrapper",
    "async_save_on_cpu",
    "base_check_fn",
    "checkpoint",
    "checkpoint_exclude_wrapper",
    "checkpoint_wrapper",
    "ckpt_wrapper",
    "clear_recompute_session",
    "create_native_selective_checkpoint_contexts",
    "create_selective_checkpoint_contexts",
    "get_class_activation_wrapper",
    "get_recompute_state",
    "ignore_sac_ops",
    "is_compiling",
    "is_recomputing",
    "noop_context_fn",
    "recompute_handle",
    "recompute_handle_collector_ctx",
    "recompute_session_ctx",
    "swap",
    "swap_tensor_wrapper",
    "swap_wrapper",
    "swapped_bytes",
]
