"""What `attach` does with no trainer, and the loop that needs no `attach`."""

import accelerate
import pytest
import torch
import transformers
from support import PLAIN, assert_same, run_python

from ebbtide import OffloadSession, attach

from .programs import (
    Network,
    assert_only_training_was_managed,
    config,
    dataset,
    weights,
)


class Trainer:
    def training_step(self): ...


@pytest.mark.parametrize("given", [None, Trainer(), Network(), transformers.Trainer])
def test_an_unknown_object_gets_the_remedy(given):
    with pytest.raises(TypeError, match=r"an instance of Hugging Face's.*with session"):
        attach(given, config())


def test_no_library_is_imported_to_offer_or_to_refuse():
    output = run_python("""
        import sys
        from ebbtide import *
        try:
            attach(object())
        except TypeError:
            print(*sys.modules)
    """).stdout
    libraries = {"torch", "transformers", "lightning", "pytorch_lightning"}
    assert libraries.isdisjoint(output.split())
    assert "ebbtide" in output.split()


def test_accelerate_needs_only_the_session():
    def train(scope):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = Network()
        model, optimizer, batches = accelerator.prepare(
            model,
            torch.optim.AdamW(model.parameters()),
            torch.utils.data.DataLoader(dataset(), batch_size=2),
        )
        for batch in batches:
            with accelerator.accumulate(model):
                with scope:
                    accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        return model

    session = OffloadSession(config())
    model = train(session)
    assert_same(weights(model), weights(train(PLAIN)))
    assert_only_training_was_managed(model, session)
