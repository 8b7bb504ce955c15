"""What the server in `warm` imports once, for all its children."""
# ruff: noqa: F401

import gc

import lightning
import peft
import pytest
import torch._inductor.compile_fx
import torch.distributed.fsdp
import torch.distributed.run
from transformers import GPT2LMHeadModel, LlamaForCausalLM

# A collection in a child would copy all of the server's pages.
gc.freeze()
