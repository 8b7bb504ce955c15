"""PEFT's LoRA and its variants, over frozen models."""

from functools import partial

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from .program import Program
from .tiny import inputs_for, tiny_model

MODELS = {
    "llama": AutoModelForCausalLM,
    "gpt2": AutoModelForCausalLM,
    "gemma2": AutoModelForCausalLM,
    "t5": AutoModelForSeq2SeqLM,
    "bert": AutoModel,
    "vit": AutoModel,
    "whisper": AutoModel,
}
VARIANTS = ("lora", "dora", "bfloat16", "checkpointed", "reentrant")
LEAST_MOVED = len(MODELS) * len(VARIANTS)
QUICK_LEAST_MOVED = len(VARIANTS)


def build(model_type, variant):
    model = tiny_model(model_type, MODELS[model_type])
    inputs = inputs_for(model)
    if MODELS[model_type] is not AutoModel:
        inputs["labels"] = inputs["input_ids"]
    if variant == "bfloat16":
        model.bfloat16()
        inputs = {
            name: value.bfloat16() if value.dtype == torch.float32 else value
            for name, value in inputs.items()
        }
    if variant in ("checkpointed", "reentrant"):
        model.gradient_checkpointing_enable({"use_reentrant": variant == "reentrant"})
    config = LoraConfig(
        r=4,
        target_modules="all-linear",
        lora_dropout=0.1,
        use_dora=variant == "dora",
        # By default B starts at zero, and then so does every gradient of A.
        init_lora_weights=False,
    )
    return Program(get_peft_model(model, config).train(), kwargs=inputs)


def programs(quick):
    return {
        f"{model_type}.{variant}": partial(build, model_type, variant)
        for model_type in (["llama"] if quick else MODELS)
        for variant in VARIANTS
    }
