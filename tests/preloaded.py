"""What the server in `warm` imports once, for all its children."""
# ruff: noqa: F401

import gc
import os

import lightning
import peft
import pytest
import torch._inductor.compile_fx
import torch.distributed.fsdp
import torch.distributed.run
from transformers import GPT2LMHeadModel, LlamaForCausalLM

# Torch renews its thread pool at the first use after a fork, with no lock. The threads
# that autograd starts while it compiles would race to do that, and abort.
os.register_at_fork(
    after_in_child=lambda: torch.set_num_threads(torch.get_num_threads())
)
# A collection in a child would copy all of the server's pages.
gc.freeze()
