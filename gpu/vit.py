"""A vision transformer in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

PATCH = 16


@dataclass(frozen=True)
class Shape:
    """The size of a model and of its batches. The defaults are ViT-L/16's."""

    width: int = 1024
    depth: int = 24
    heads: int = 16
    side: int = 224
    batch_size: int = 128
    classes: int = 1000


TINY = Shape(width=64, depth=4, heads=4, side=64, batch_size=32, classes=10)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.project(x).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(query, key, value)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class VisionTransformer(nn.Module):
    """Maps images and their labels to a loss."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, width = shape, shape.width
        self.patches = nn.Conv2d(3, width, PATCH, stride=PATCH)
        tokens = 1 + (shape.side // PATCH) ** 2
        # The first is the class token.
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.ModuleList(
            Block(width, shape.heads) for _ in range(shape.depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, shape.classes))

    def batch(self) -> tuple[Tensor, Tensor]:
        """Draw the arguments of one call, on the model's device."""
        size, side, like = self.shape.batch_size, self.shape.side, self.positions
        images = like.new_empty(size, 3, side, side).normal_()
        return images, torch.randint(self.shape.classes, (size,), device=like.device)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = functional.pad(x, (0, 0, 1, 0)) + self.positions
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(x[:, 0]).float(), labels)
