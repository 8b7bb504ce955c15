"""Which modules are blocks, and that the model stays as it was."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers
from support import MIB, session
from torch import nn

from ebbtide import OffloadWarning
from ebbtide._blocks import finding

from .programs import Layer, Stack, assert_reruns_blocks, twins_of


def paths(model, blocks="auto"):
    return list(finding.find(model, finding.read_choice(blocks)).values())


def llama(depth=2):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=depth,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def test_the_librarys_own_layers_come_first():
    assert paths(llama()) == ["model.layers.0", "model.layers.1"]


def test_the_layers_of_a_stage_are_found_and_not_the_stage():
    config = transformers.ResNetConfig(hidden_sizes=[16, 32], depths=[2, 2])
    assert paths(transformers.ResNetModel(config)) == [
        f"encoder.stages.{stage}.layers.{layer}" for stage in "01" for layer in "01"
    ]


def test_a_lone_op_is_no_block():
    stem = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)
    assert paths(nn.Sequential(*stem, Layer(), Layer())) == ["3", "4"]


def test_repeated_attributes_will_do_if_there_is_no_container():
    model = nn.Module()
    model.first, model.head, model.second = Layer(), nn.Linear(4, 4), Layer()
    assert paths(model) == ["first", "second"]


def test_modules_and_classes_can_be_named():
    model = Stack()
    assert paths(model, [model.layers[1]]) == ["layers.1"]
    assert paths(model, [Layer]) == paths(model, Layer) == paths(model, model.layers)
    assert_reruns_blocks(twins_of(Stack, blocks=[Layer]))


@pytest.mark.parametrize(
    "blocks", [[nn.Conv2d], [Layer, nn.Conv2d], [Layer()], [], [nn.ModuleList]]
)
def test_a_list_that_matches_nothing_lists_the_candidates(blocks):
    candidates = r"Layer \(8, such as layers.0\), Linear \(8, such as layers.0.linear\)"
    with pytest.raises(ValueError, match=candidates):
        session(model=Stack(), blocks=blocks)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"blocks": [Layer]}, ValueError, "give model= too"),
        ({"model": "gpt2"}, TypeError, "give an nn.Module"),
        ({"model": Layer(), "blocks": "Layer"}, ValueError, "give 'auto', or a list"),
        ({"model": Layer(), "blocks": ["Layer"]}, TypeError, "give 'auto', or a list"),
    ],
)
def test_other_mistakes_name_the_remedy(arguments, error, message):
    with pytest.raises(error, match=message):
        session(**arguments)


def test_a_model_with_no_blocks_is_told_so_once():
    model = nn.Linear(4, 4)
    managed = session(model=model)
    with pytest.warns(OffloadWarning, match="no repeated layers") as said:
        for _ in range(2):
            with managed:
                model(torch.ones(4)).sum().backward()
    assert len(said) == 1


def test_the_model_is_unchanged_between_steps_and_copies_are_within_one():
    model = Stack()
    before = [vars(module).copy() for module in model.modules()], pickle.dumps(model)
    names = list(model.state_dict())
    managed = session(Stack.budget_mb, model=model, planner="recompute")
    for _ in range(3):
        with managed:
            model().backward()
            twin = copy.deepcopy(model)
            assert list(model.state_dict()) == names
    assert managed.stats().recomputed_bytes > 0
    assert all(layer._compiled_call_impl is None for layer in twin.layers)
    assert [vars(module) for module in model.modules()][1:] == before[0][1:]
    assert len(pickle.dumps(model)) == len(before[1])


def test_a_closed_session_lets_go_of_the_model():
    model = Stack()
    managed = session(Stack.budget_mb, model=model, planner="recompute")
    for _ in range(3):
        model.step(managed)
    assert managed.stats().recomputed_bytes > 0
    managed.close()
    layer = weakref.ref(model.layers[0])
    del model
    gc.collect()
    assert layer() is None


def test_a_library_model_with_lora_and_its_cache():
    import peft

    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
    model = peft.get_peft_model(llama(depth=8), lora).train()
    model.add_adapter("other", lora)
    for layer in model.get_base_model().model.layers:
        layer.mlp.act_fn = Opaque()
    tokens = torch.randint(64, (8, 128))

    def gradients(scope, **options):
        torch.manual_seed(0)
        model.set_adapter("default")
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        with scope:
            loss = model(input_ids=tokens, labels=tokens, **options).loss
            model.set_adapter("other")
            for weight in trained:
                weight.requires_grad_()
            return torch.autograd.grad(loss, trained)

    expected = gradients(torch.enable_grad())
    managed = session(30, model=model, planner="recompute")
    for _ in range(4):
        torch.testing.assert_close(
            gradients(managed, use_cache=False), expected, rtol=0, atol=0
        )
    assert managed.stats().recomputed_bytes > 20 * MIB
    assert managed.stats().offloaded_bytes == 0
    with pytest.warns(OffloadWarning, match="DynamicCache; pass use_cache=False"):
        torch.testing.assert_close(
            gradients(managed, use_cache=True), expected, rtol=0, atol=0
        )


class Opaque(nn.Module):
    forward = Layer.waves
