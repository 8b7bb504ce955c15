"""PyTorch's ModuleInfo samples, in training and, where it differs, in evaluation."""

import copy
from functools import partial

import torch
from torch.testing._internal.common_modules import module_db

from .program import Program
from .samples import as_leaves, spread
from .training import seed_everything

LEAST_MOVED = 360
QUICK_LEAST_MOVED = 40


def build(module_class, sample, training):
    settings, inputs = copy.deepcopy(sample.constructor_input), sample.forward_input
    module = module_class(*settings.args, **settings.kwargs).train(training)
    return Program(module, *as_leaves((inputs.args, inputs.kwargs)))


def programs(quick):
    found = {}
    for info in module_db[:: 6 if quick else 1]:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            seed_everything()
            samples = info.module_inputs_func(
                info, "cpu", torch.float32, requires_grad=True, training=training
            )
            name = info.name if training else f"{info.name}.eval"
            for index, sample in spread([s for s in samples if s.forward_input]):
                builder = partial(build, info.module_cls, sample, training)
                found[f"{name}[{index}]"] = builder
    return found
