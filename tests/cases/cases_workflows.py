"""Fine-tuning habits that keep state outside the autograd graph."""

import torch
import torch.nn.functional as F
from harness import WIDTH, backward, batch, mark, mlp, train
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM


class Adapted(nn.Module):
    """A frozen layer with two low-rank adapters, at most one of them active."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.adapters = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)) for _ in range(2)
        )
        self.active = None

    def forward(self, x):
        h = self.base(x)
        if self.active is not None:
            h = h + self.adapters[self.active](x)
        return F.gelu(h)


def case_adapters_switched_before_backward(scope):
    """Run a frozen model with each adapter, then with none, before one backward."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Adapted() for _ in range(4)))

    def run(x, adapter):
        for layer in model:
            layer.active = adapter
        return model(x)

    def step(index):
        x = batch()
        tuned = run(x, index % 2) - run(x, 1 - index % 2) / 2
        return [backward(tuned - run(x, None))]

    return train(scope, model, step)


def case_frozen_weights_released_between_uses(scope):
    """Rebind frozen weights to empty data except while their own layer needs them."""
    torch.manual_seed(0)
    model = mlp(6)
    norms = [nn.LayerNorm(WIDTH).requires_grad_(False) for _ in model]
    stored = {p: torch.randn(WIDTH) for norm in norms for p in norm.parameters()}

    def gather(norm):
        for weight in norm.parameters():
            weight.data = stored[weight].clone()

    def release(norm):
        for weight in norm.parameters():
            weight.data = torch.empty(0)

    def normalize(norm, x):
        gather(norm)
        output = norm(x)
        release(norm)
        output.grad_fn.register_prehook(lambda _: gather(norm))
        output.grad_fn.register_hook(lambda *_: release(norm))
        return output

    def step(_):
        x = batch()
        for block, norm in zip(model, norms, strict=True):
            x = normalize(norm, block(x))
        return [backward(x), torch.tensor([weight.numel() for weight in stored])]

    return train(scope, model, step)


class ScaledSine(torch.autograd.Function):
    """Reads a scale that travels with its input as a Python attribute."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x / x.scale).sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (x / x.scale).cos() / x.scale


def case_attribute_on_saved_activation(scope):
    """Tag activations with a scale, as low-precision kernels do, for backward."""
    torch.manual_seed(0)
    model = mlp(6)

    def step(_):
        x = batch()
        for block in model:
            x = block(x)
            x.scale = x.detach().abs().max().item()
            x = ScaledSine.apply(x)
        return [backward(x)]

    return train(scope, model, step)


def case_training_through_kv_cache(scope):
    """Feed a sequence in chunks that extend one cache, then backpropagate once."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))

    def step(_):
        cache, loss = None, 0
        for chunk in torch.randint(3, 256, (3, 8, 40)):
            output = model(chunk, labels=chunk, cache=cache, use_cache=True)
            cache, loss = output.cache, loss + output.loss
        loss.backward()
        return [loss, output.logits, torch.tensor(cache.get_seq_length())]

    return train(scope, model, step)


@mark(steady=True)
def case_input_and_weight_gradients_apart(scope):
    """Take the input's gradient first and the weights' later, as in zero-bubble."""
    torch.manual_seed(0)
    model = mlp(6)

    def step(_):
        x = batch().requires_grad_()
        loss = model(x).square().mean()
        (to_input,) = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward(inputs=list(model.parameters()))
        return [loss, to_input]

    return train(scope, model, step)
