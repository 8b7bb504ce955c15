"""Runs a program's forward and backward, and gathers the bits that they leave."""

import random
import weakref

import numpy
import torch

from .program import map_tensors, tensors_in


def seed_everything():
    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)


def dense(tensor):
    tensor = tensor.detach()
    return tensor if tensor.layout == torch.strided else tensor.to_dense()


def bits(tensor):
    """As bytes, so that NaN equals itself and 0.0 differs from -0.0."""
    if tensor is None:
        return None
    values = dense(tensor).resolve_conj().resolve_neg()
    flat = torch.empty(values.numel(), dtype=values.dtype).copy_(values.flatten())
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).numpy().tobytes()


def copy_with_layout(tensor):
    """A copy that keeps gaps between elements, where `clone` would close them."""
    if tensor.layout != torch.strided or 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def forward(program):
    """Gives copies of the outputs, so that autograd alone owns what it saved."""
    args, kwargs = map_tensors(copy_with_layout, (program.args, program.kwargs or {}))
    return [output.clone() for output in tensors_in(program.forward(*args, **kwargs))]


def backward(outputs):
    roots = [output for output in outputs if output.requires_grad]
    slopes = [
        torch.randn_like(root) if root.layout == torch.strided else root.detach()
        for root in roots
    ]
    torch.autograd.backward(roots, slopes)


def step(program, scope, ballast_bytes=1024):
    inputs = tensors_in([program.args, program.kwargs])
    leaves = {f"input {index}": tensor for index, tensor in enumerate(inputs)}
    leaves = {name: leaf for name, leaf in leaves.items() if leaf.is_leaf}
    leaves.update(program.module.named_parameters())
    for leaf in leaves.values():
        leaf.grad = None
    seed_everything()
    with scope:
        outputs = forward(program)
        torch.empty(ballast_bytes, dtype=torch.uint8)
        backward(outputs)
    results = {f"output {index}": output for index, output in enumerate(outputs)}
    results |= {f"gradient of {name}": leaf.grad for name, leaf in leaves.items()}
    results |= {f"buffer {name}": b for name, b in program.module.named_buffers()}
    results["random state"] = torch.get_rng_state()
    return {name: bits(tensor) for name, tensor in results.items()}


def saves_activations(program):
    """Whether plain autograd keeps a dense tensor that the step itself allocates."""
    saves = weakref.WeakValueDictionary()

    def pack(tensor):
        alias = tensor.detach()
        saves[id(alias)] = alias
        return alias

    def addresses(tensors):
        storages = (t.untyped_storage() for t in tensors if t.layout == torch.strided)
        return {storage.data_ptr() for storage in storages if storage.nbytes()}

    seed_everything()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda alias: alias):
        outputs = forward(program)
    state = [
        tensors_in([vars(module), module._parameters, module._buffers])
        for module in program.module.modules()
    ]
    return bool(outputs and addresses(saves.values()) - addresses(tensors_in(state)))
