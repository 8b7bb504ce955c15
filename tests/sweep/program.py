"""What a family gives the sweep, and what the sweep says about it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn


@dataclass(frozen=True)
class Program:
    """A forward pass. It gets copies of the inputs, made inside the step."""

    forward: Callable[..., Any]
    args: tuple = ()
    kwargs: Mapping[str, Any] | None = None

    @property
    def module(self):
        return self.forward if isinstance(self.forward, nn.Module) else nn.Identity()


@dataclass(frozen=True)
class Verdict:
    name: str
    outcome: Literal["reran", "moved", "unmoved", "skipped", "failed"]
    reason: str = ""


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return value
