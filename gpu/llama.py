"""A Llama-like language model in plain torch, so that the GPU machine needs no more."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

HEAD_WIDTH = 64


@dataclass(frozen=True)
class Shape:
    """The size of a model and of its batches."""

    width: int
    depth: int
    length: int
    batch_size: int
    vocabulary: int


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Block(nn.Module):
    """Causal attention with rotary positions, then a gated feed-forward layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width * 11 // 4
        self.attention_norm = nn.RMSNorm(width)
        self.query, self.key, self.value, self.output = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )
        self.feed_forward_norm = nn.RMSNorm(width)
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.feed_forward_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    """Maps a batch of tokens to its loss."""

    def __init__(self, shape: Shape, checkpointed: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.checkpointed = checkpointed
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape.width) for _ in range(shape.depth))
        self.norm = nn.RMSNorm(shape.width)
        self.head = nn.Linear(shape.width, shape.vocabulary, bias=False)
        rates = 10_000 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        angles = torch.arange(shape.length).outer(rates)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def batch(self, seed: int) -> Tensor:
        """Return random tokens, on the model's device."""
        size = (self.shape.batch_size, self.shape.length + 1)
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(self.shape.vocabulary, size, generator=generator)
        return tokens.to(self.cos.device)

    def forward(
        self, tokens: Tensor, after_block: Callable[[int, Tensor], None] | None = None
    ) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        for index, block in enumerate(self.blocks):
            if self.checkpointed:
                x = checkpoint(block, x, self.cos, self.sin, use_reentrant=False)
            else:
                x = block(x, self.cos, self.sin)
            if after_block:
                after_block(index, x)
        logits = self.head(self.norm(x)).flatten(0, 1)
        return functional.cross_entropy(logits, tokens[:, 1:].flatten())
