"""The names and defaults that a program written for HyperParallel relies on."""

import inspect

import pytest

from ebbtide import activation_memory

SWAPPING = "group_swap=False, cpu_pool=None"
SIGNATURES = {
    "checkpoint": "function, *args, swap_inputs=False, policy_fn=None, "
    f"context_fn=None, {SWAPPING}, early_stop=True, **kwargs",
    "swap": f"function, *args, policy_fn=None, {SWAPPING}, **kwargs",
    "checkpoint_wrapper": "module, **checkpoint_kwargs",
    "checkpoint_exclude_wrapper": "module, *, save_output=True",
    "swap_wrapper": f"module, policy_fn=None, {SWAPPING}",
    "swap_tensor_wrapper": f"target, tag=None, {SWAPPING}",
    "async_save_on_cpu": f"policy_fn=None, {SWAPPING}",
    "recompute_handle_collector_ctx": "",
    "recompute_handle": "handle, session_id",
    "recompute_session_ctx": "session_id, retain_on_unpack=False",
    "clear_recompute_session": "session_id",
    "ignore_sac_ops": "ignore_ops",
    "create_selective_checkpoint_contexts": "policy_fn_or_list, "
    f"allow_cache_entry_mutation=False, {SWAPPING}",
    "create_native_selective_checkpoint_contexts": "policy_fn",
    "get_class_activation_wrapper": "",
    "noop_context_fn": "",
    "is_compiling": "",
    "ActivationWrapper": "module, *, track_overlaps=True",
    "PinnedMemoryPool": f"max_host_bytes, align_limit={2**31}",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_each_name_is_exported_with_its_signature(name):
    parameters = inspect.signature(getattr(activation_memory, name)).parameters
    untyped = [it.replace(annotation=it.empty) for it in parameters.values()]
    assert str(inspect.Signature(untyped)) == f"({SIGNATURES[name]})"
    assert name in activation_memory.__all__
