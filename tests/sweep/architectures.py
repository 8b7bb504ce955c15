"""Every architecture in transformers that can be shrunk by rule."""

from functools import partial

from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from .program import Program
from .tiny import inputs_for, tiny_model

QUICK = [
    "llama",
    "gpt2",
    "mamba",
    "bert",
    "t5",
    "mixtral",
    "vit",
    "resnet",
    "wav2vec2",
    "whisper",
]
LEAST_MOVED = 330
QUICK_LEAST_MOVED = len(QUICK)


def build(model_type):
    model = tiny_model(model_type)
    return Program(model, kwargs=inputs_for(model))


def programs(quick):
    names = QUICK if quick else MODEL_MAPPING_NAMES
    return {name: partial(build, name) for name in names}
