"""Finds the modules that are blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_MOST_CANDIDATES = 20

Choice = list[nn.Module | type[nn.Module]] | None


def read_choice(blocks: object) -> Choice:
    """The modules and classes that the user named, or None for ``"auto"``."""
    remedy = "give 'auto', or a list of the model's modules or of their classes"
    if isinstance(blocks, str):
        if blocks == "auto":
            return None
        raise ValueError(f"blocks is {blocks!r}; {remedy}")
    entries: list[Any] = list(blocks) if isinstance(blocks, Iterable) else [blocks]
    for entry in entries:
        if not issubclass(entry if isinstance(entry, type) else type(entry), nn.Module):
            raise TypeError(f"blocks has {entry!r}; {remedy}")
    return entries


def find(model: nn.Module, choice: Choice) -> dict[nn.Module, str]:
    """Each block, as it is called, and its path."""
    paths = {module: _tidy(path, module) for path, module in model.named_modules()}
    if choice is None:
        found = _library_layers(model) or _repeated(model, _CONTAINERS)
        found = found or _repeated(model, (nn.Module,))
    else:
        found = _chosen(paths, choice)
    # A rerun must go through the compiler as the first call did.
    compilers = {_source(module): module for module in paths if _is_compiler(module)}
    called = (compilers.get(module, module) for module in found)
    return {module: paths[module] for module in called}


def _is_compiler(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def _source(module: nn.Module) -> nn.Module:
    return module.get_submodule("_orig_mod") if _is_compiler(module) else module


def _tidy(path: str, module: nn.Module) -> str:
    parts = (part for part in path.split(".") if part != "_orig_mod")
    return ".".join(parts) or type(module).__name__


def _library_layers(module: nn.Module) -> list[nn.Module]:
    # By name, because transformers may not be installed.
    if any(
        base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__
    ):
        return [module]
    return [layer for child in module.children() for layer in _library_layers(child)]


def _repeated(module: nn.Module, containers: tuple[type, ...]) -> list[nn.Module]:
    """The outermost children of a container that have a sibling of their class."""
    children = [child for child in module._modules.values() if child is not None]
    counts = Counter(map(_kind, children) if isinstance(module, containers) else ())
    found = []
    for child in children:
        if counts[_kind(child)] > 1 and not _is_one_op(child):
            found += _stage_layers(child) or [child]
        else:
            found += _repeated(child, containers)
    return found


def _kind(module: nn.Module) -> str:
    # FSDP gives each module a class of its own.
    return type(_source(module)).__name__.removeprefix("FSDP")


def _is_one_op(module: nn.Module) -> bool:
    return not module._modules and type(module).__module__.startswith("torch.nn.")


def _stage_layers(module: nn.Module) -> list[nn.Module]:
    """The layers of a stage, which is nothing but a stack of them."""
    if _is_compiler(module) or module._compiled_call_impl is not None:
        return []
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return _repeated(module, _CONTAINERS) or list(module.children())
    children = list(module.children())
    if isinstance(module, nn.Sequential) and len(set(map(_kind, children))) == 1:
        return _repeated(module, _CONTAINERS)
    is_stage = len(children) == 1 and isinstance(children[0], nn.Sequential)
    return _stage_layers(children[0]) if is_stage else []


def _chosen(
    paths: dict[nn.Module, str], choice: list[nn.Module | type[nn.Module]]
) -> list[nn.Module]:
    def matches(entry: nn.Module | type[nn.Module]) -> Iterator[nn.Module]:
        for module in filter(_can_be_called, paths):
            if (
                isinstance(module, entry)
                if isinstance(entry, type)
                else module is entry
            ):
                yield module

    found = [list(matches(entry)) for entry in choice]
    if choice and all(found):
        return [module for modules in found for module in modules]
    fault = "blocks is empty"
    if choice:
        entry = choice[found.index([])]
        name = entry.__name__ if isinstance(entry, type) else f"a {_kind(entry)}"
        fault = f"blocks has {name}, which matches no module that the model can call"
    raise ValueError(f"{fault}; give 'auto', or choose from {_candidates(paths)}")


def _can_be_called(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _candidates(paths: dict[nn.Module, str]) -> str:
    by_class: dict[str, list[str]] = {}
    for module, path in paths.items():
        if _can_be_called(module) and not _is_compiler(module):
            by_class.setdefault(type(module).__name__, []).append(path)
    listed = [
        f"{name} ({len(places)}, such as {places[0]})"
        for name, places in by_class.items()
    ]
    rest = len(listed) - _MOST_CANDIDATES
    return ", ".join(listed[:_MOST_CANDIDATES]) + (f" and {rest} more" * (rest > 0))
