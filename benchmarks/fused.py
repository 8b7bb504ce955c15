"""Llama's norm and MLP as custom Functions, as libraries of fused kernels have them."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        scale = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
        ctx.save_for_backward(x, gain, scale)
        return (x * scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, gain, scale = ctx.saved_tensors
        normed, scaled = x * scale, gradient * gain
        scaled -= normed * (scaled * normed).mean(-1, keepdim=True)
        return scaled.mul_(scale), normed.mul_(gradient).flatten(0, -2).sum(0), None


class GatedMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        gate, up = linear(x, weights[0]), linear(x, weights[1])
        ctx.save_for_backward(x, gate, up, *weights)
        return linear(silu(gate).mul_(up), weights[2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        *saved, gate_weight, up_weight, down_weight = ctx.saved_tensors
        x, gate, up, outer = (tensor.flatten(0, -2) for tensor in (*saved, gradient))
        of_down_weight = outer.T @ silu(gate).mul_(up)
        inner = outer @ down_weight
        of_up = silu(gate).mul_(inner)
        of_gate = torch.ops.aten.silu_backward(inner.mul_(up), gate)
        of_x = (of_gate @ gate_weight).addmm_(of_up, up_weight).view_as(gradient)
        return of_x, of_gate.T @ x, of_up.T @ x, of_down_weight


def normalize(norm: Any, x: Tensor) -> Tensor:
    return RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


def feed_forward(mlp: Any, x: Tensor) -> Tensor:
    parts = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    return GatedMlp.apply(x, *(part.weight for part in parts))


def fuse(llama: nn.Module) -> None:
    forwards = {"LlamaRMSNorm": normalize, "LlamaMLP": feed_forward}
    for module in llama.modules():
        if forward := forwards.get(type(module).__name__):
            module.forward = functools.partial(forward, module)
