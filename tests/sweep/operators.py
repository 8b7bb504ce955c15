"""PyTorch's OpInfo samples, for every operator with a float32 derivative."""

from functools import partial

import torch
from torch.testing._internal.common_methods_invocations import op_db

from .program import Program
from .samples import as_leaves, spread

LEAST_MOVED = 1150
QUICK_LEAST_MOVED = 100


def build(operator, sample):
    args, kwargs = as_leaves(((sample.input, *sample.args), dict(sample.kwargs)))
    return Program(operator, args, kwargs)


def programs(quick):
    found = {}
    for info in op_db[:: 8 if quick else 1]:
        has_float32 = torch.float32 in info.supported_backward_dtypes("cpu")
        if not (info.supports_autograd and has_float32):
            continue
        samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
        picked = spread(samples)
        for index, sample in picked:
            found[f"{info.full_name}[{index}]"] = partial(build, info.op, sample)
        if picked and info.inplace_variant and info.supports_inplace_autograd:
            index, sample = picked[len(picked) // 2]
            in_place = partial(build, info.inplace_variant, sample)
            found[f"{info.full_name}_[{index}]"] = in_place
    return found
