"""Runs each call twice, on differently poisoned memory, and compares whole storages."""

import contextlib
import ctypes
from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .allow_list import is_in_place

aten = torch.ops.aten
M_PERTURB = -6
LIBC = ctypes.CDLL(None)
# A recipe may start at one of these, so the bytes that it replaces must not matter.
OVERWRITES = {
    aten.bernoulli_,
    aten.copy_,
    aten.fill_,
    aten.normal_,
    aten.uniform_,
    aten.zero_,
}
BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default}


def poison_cached_gpu_blocks(byte):
    for segment in torch.cuda.memory_snapshot():
        device, address = torch.device("cuda", segment["device"]), segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                borrow = torch._C._construct_storage_from_data_pointer
                borrow(address, device, block["size"]).fill_(byte)
            address += block["size"]


def generators():
    """Those of GPUs are among them once CUDA has started."""
    return torch.default_generator, *torch.cuda.default_generators


def random_states():
    return [generator.get_state() for generator in generators()]


@contextlib.contextmanager
def poisoned(byte):
    if torch.cuda.is_initialized():
        poison_cached_gpu_blocks(byte)
    LIBC.mallopt(M_PERTURB, byte)
    try:
        yield
    finally:
        LIBC.mallopt(M_PERTURB, 0)


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def key(tensor):
    return tensor.untyped_storage()._cdata


def contents(tensor):
    storage = tensor.untyped_storage().cpu()
    data = ctypes.string_at(storage.data_ptr(), storage.nbytes())
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), data


def is_plain(tensor):
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (tensor.is_meta or is_lazy)


def rebuilt(inputs):
    """Inputs as a rerun gets them: the same layouts, elsewhere, with no history."""
    storages = {}

    def rebuild(tensor):
        if key(tensor) not in storages:
            storages[key(tensor)] = tensor.untyped_storage().clone()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(storages[key(tensor)], *layout)

    inputs = tree_map_only(torch.Generator, torch.Generator.clone_state, inputs)
    return tree_map_only(torch.Tensor, rebuild, inputs)


def rerun_inputs(operator, args, kwargs):
    """Also gives the tensors that only the first run may write."""
    args_again, kwargs_again = rebuilt((list(args), kwargs))
    if operator in BATCH_NORMS and args[5]:
        args_again[3:5] = None, None
        return args_again, kwargs_again, tensors_in(args[3:5])
    if operator.overloadpacket in OVERWRITES:
        target, *sources = tensors_in(args_again)
        is_whole = target.nbytes == target.untyped_storage().nbytes()
        if is_whole and key(target) not in map(key, sources):
            target.untyped_storage().fill_(0x3C)
    return args_again, kwargs_again, []


def observe(operator, args, kwargs, poison, may_change=()):
    """Gives a call's result, the state that it leaves, and the rules that it broke."""
    inputs = tensors_in((args, kwargs))
    written = [args[0], *may_change] if is_in_place(operator) else may_change
    read = [tensor for tensor in inputs if key(tensor) not in map(key, written)]
    before, random_before = [contents(t) for t in read], random_states()
    with poisoned(poison):
        result = operator(*args, **kwargs)
    outputs, random_after = tensors_in(result), random_states()

    faults = set()
    if before != [contents(tensor) for tensor in read]:
        faults.add("it changes an input")
    is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
    if not is_seeded and not all(map(torch.equal, random_before, random_after)):
        faults.add("it draws random numbers without the tag")
    keys = [key(output) for output in outputs]
    if is_in_place(operator):
        if keys != [key(args[0])]:
            faults.add("it does not return what it writes")
    elif len(set(keys) - set(map(key, inputs))) != len(keys):
        faults.add("an output shares its storage")
    return result, [contents(t) for t in (*outputs, *random_after)], faults


class Auditor(TorchDispatchMode):
    """Audits each call of the named operators that is made under it."""

    def __init__(self, names):
        super().__init__()
        self.names = set(names)
        self.dtypes = defaultdict(set)
        self.faults = defaultdict(set)
        self.varying_results = defaultdict(set)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.name(), kwargs or {}
        inputs = tensors_in((args, kwargs))
        if name not in self.names or not all(map(is_plain, inputs)):
            return operator(*args, **kwargs)

        args_again, kwargs_again, may_change = rerun_inputs(operator, args, kwargs)
        states = random_states()
        result, first, faults = observe(operator, args, kwargs, 0x55, may_change)
        for generator, state in zip(generators(), states, strict=True):
            generator.set_state(state)
        try:
            _, second, more = observe(operator, args_again, kwargs_again, 0xAA)
            faults |= more if first == second else {"a rerun gives other bytes", *more}
            pairs = enumerate(zip(first, second, strict=False))
            self.varying_results[name] |= {i for i, (a, b) in pairs if a != b}
        except Exception as error:
            faults.add(f"a rerun raises {error!r}")

        self.faults[name] |= faults
        outputs = [tensor for tensor in tensors_in(result) if tensor.numel()]
        if outputs:
            self.dtypes[name] |= {tensor.dtype for tensor in inputs + outputs}
        return result
