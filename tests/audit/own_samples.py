"""Calls that OpInfo lacks: rarer overloads, and sizes that reach blocked kernels."""

import torch
from torch import nn
from torch.nn import functional

aten = torch.ops.aten


def device_type():
    return torch.get_default_device().type


def overloads(dtype):
    x = torch.rand(37, 67, dtype=dtype)
    for name in ("add", "sub", "mul", "div"):
        getattr(aten, name).Scalar(x, 3)
        getattr(aten, f"{name}_").Scalar(x.clone(), 3)
    for name in ("eq", "ne", "ge", "gt", "le", "lt", "remainder", "rsub", "pow_"):
        getattr(aten, name).Scalar(x.clone(), 0.5)
    aten.pow.Scalar(2, x)
    x.pow(3)
    x.clone().clamp_(0.2, 0.7).clamp_min_(0.3)
    x.clamp(0.2, 0.7).clamp_min(0.3).clamp_max(0.6)
    for name in ("elu", "hardsigmoid", "hardswish", "hardtanh", "mish", "relu"):
        getattr(functional, name)(x - 0.5, inplace=True)
    mask = x > 0.5
    ~(mask & mask.flip(0)) | mask


def overwrites(dtype):
    x = torch.rand(37, 67, dtype=dtype)
    for target in (torch.empty_like(x), x.T.clone().T, x.repeat(2, 2)[::2, 3:70]):
        target.copy_(x).copy_(x[0].double())
        target.fill_(2).fill_(x[0, 0]).zero_()
        for generator in (None, torch.Generator(device_type())):
            target.bernoulli_(0.3, generator=generator)
            target.bernoulli_(x, generator=generator)
            target.uniform_(generator=generator).normal_(generator=generator)


def random_numbers(dtype):
    for factory in (torch.rand, torch.randn):
        factory(37, 67, dtype=dtype)
        factory(37, 67, dtype=dtype, generator=torch.Generator(device_type()))
    x = torch.rand(37, 67, dtype=dtype)
    torch.bernoulli(torch.rand_like(x), 0.3)
    for is_training in (True, False):
        torch.native_dropout(x, 0.3, is_training)


def attention(dtype):
    query = torch.randn(2, 131, 4, 24, dtype=dtype, requires_grad=True).transpose(1, 2)
    shared = query[:, :2]
    mask = torch.rand(2, 1, 131, 131) > 0.2
    mask[0, 0, 5] = False
    attend = functional.scaled_dot_product_attention
    attend(query, query, query, is_causal=True)
    attend(query, query, query, attn_mask=mask)
    attend(query, shared, shared, enable_gqa=True)
    attend(query, query, query, attn_mask=mask, dropout_p=0.1)


def transformer(dtype):
    model = nn.Sequential(
        nn.Embedding(50, 72),
        nn.TransformerEncoderLayer(72, 3, 136, activation="gelu", batch_first=True),
        nn.RMSNorm(72),
        nn.utils.parametrizations.weight_norm(nn.Linear(72, 50)),
        nn.LogSoftmax(-1),
    )
    tokens = torch.randint(50, (3, 45))
    with torch.autocast(device_type(), enabled=dtype == torch.bfloat16):
        model(tokens)
    model.to(dtype)(tokens)


def convolutions(dtype):
    model = nn.Sequential(
        nn.Conv2d(3, 20, 7, stride=2, padding=3),
        nn.BatchNorm2d(20),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
        nn.Conv2d(20, 20, 3, padding=1, groups=20),
        nn.GroupNorm(4, 20),
        nn.SiLU(inplace=True),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(20, 12, 2, stride=2),
        nn.InstanceNorm2d(12, track_running_stats=True),
        nn.AvgPool2d(2),
        nn.Conv2d(12, 9, 1),
        nn.AdaptiveAvgPool2d(3),
    )
    for layout in (torch.contiguous_format, torch.channels_last):
        images = torch.randn(3, 3, 45, 45).to(memory_format=layout)
        for is_training in (True, False):
            model.train(is_training).to(torch.float32, memory_format=layout)
            with torch.autocast(device_type(), enabled=dtype == torch.bfloat16):
                model(images)
            model.to(dtype)(images.to(dtype))


def unsafe_ops(dtype):
    """For the test that the audit can fail."""
    x = torch.rand(37, 67, dtype=dtype)
    functional.mse_loss(x, x + 1)
    torch.empty_like(x)
    aten._unsafe_view(x, [-1])
    torch.batch_norm_update_stats(x, x[0].clone(), x[1].clone(), 0.1)


PROGRAMS = (
    overloads,
    overwrites,
    random_numbers,
    attention,
    transformer,
    convolutions,
    unsafe_ops,
)
