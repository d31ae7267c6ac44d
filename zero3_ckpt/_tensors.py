"""Finds tensors in whatever a module takes or returns."""

from collections import deque
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, ModuleType, FunctionType, MethodType)
# An argument may refer to a trainer or a dataset. Attributes are followed this many objects deep.
_OBJECT_DEPTH = 3
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))


def own_attributes(module: nn.Module) -> list[Any]:
    """What a forward may have stored on its module."""
    stored = [value for name, value in vars(module).items() if name not in _EVERY_MODULE_HAS]
    return stored + list(module.buffers(recurse=False))


def find_tensors(value: Any) -> list[torch.Tensor]:
    """Searches containers, dataclasses and plain objects, in an order that is the same on every rank."""
    if isinstance(value, torch.Tensor):
        return [value]
    found, seen = [], set()
    queue = deque([(value, 0)])
    while queue:
        item, depth = queue.popleft()
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list, deque)):
            queue.extend((child, depth) for child in item)
        elif isinstance(item, dict):
            queue.extend((child, depth) for child in item.values())
        if not isinstance(item, torch.Tensor) and type(item) not in (tuple, list, dict) and depth < _OBJECT_DEPTH:
            queue.extend((child, depth + 1) for child in _attributes(item))
    return found


def _attributes(item: Any) -> list[Any]:
    slots = [vars(cls).get("__slots__", ()) for cls in type(item).__mro__]
    names = [name for group in slots for name in ([group] if isinstance(group, str) else group)]
    values = [getattr(item, name, None) for name in names if not name.startswith("__")]
    attributes = getattr(item, "__dict__", None)
    return [*values, *attributes.values()] if isinstance(attributes, Mapping) else values


class Alias(torch.autograd.Function):
    """The same data under a node of its own. Unlike a view, it may be changed in place."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients
