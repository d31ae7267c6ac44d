"""Walks a model through torch's own tables, in torch's order.

A class may give `parameters`, `children` and their like another meaning. Even `nn.Module.parameters(module)` would not
avoid that, since it goes on to call the module's other methods.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn


def children(module: nn.Module) -> list[nn.Module]:
    by_id = {id(child): child for child in module._modules.values() if child is not None}
    return list(by_id.values())


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A module that has several parents comes once, under its first name."""
    seen = set()
    stack = [("", model)]
    while stack:
        name, module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module
            inside = [(_join(name, key), child) for key, child in module._modules.items() if child is not None]
            stack.extend(reversed(inside))


def modules(model: nn.Module) -> list[nn.Module]:
    return [module for _, module in named_modules(model)]


def own_parameters(module: nn.Module) -> list[Any]:
    by_id = {id(parameter): parameter for parameter in module._parameters.values() if parameter is not None}
    return list(by_id.values())


def named_parameters(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """A tied parameter comes once, under its first name."""
    seen = set()
    for prefix, module in named_modules(model):
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                yield _join(prefix, key), parameter


def every_name(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A tied parameter comes under each of its names, as in a `state_dict`."""
    for key, parameter in module._parameters.items():
        if parameter is not None:
            yield _join(prefix, key), parameter
    for key, child in module._modules.items():
        if child is not None:
            yield from every_name(child, _join(prefix, key))


def parameters(model: nn.Module) -> Iterator[Any]:
    return (parameter for _, parameter in named_parameters(model))


def as_deepspeed_sees(model: nn.Module) -> dict[Any, str]:
    """The names of its parameters, and of those that a module lists without having registered them.

    DeepSpeed shards and gathers the second kind too. This calls the modules' own code, so it is for its models only.
    """
    names = {parameter: name for name, parameter in named_parameters(model)}
    for prefix, module in named_modules(model):
        for parameter, name in listed_by(module).items():
            names.setdefault(parameter, _join(prefix, name))
    return names


def listed_by(module: nn.Module) -> dict[Any, str]:
    """What DeepSpeed takes for the module's own parameters, if its class has a say in that."""
    lists_parameters = type(module).named_parameters
    if lists_parameters is nn.Module.named_parameters:
        return {}
    try:
        return {parameter: name for name, parameter in lists_parameters(module, recurse=False)}
    except TypeError:
        return {}  # It takes other arguments, so DeepSpeed cannot be using it.


def _join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
