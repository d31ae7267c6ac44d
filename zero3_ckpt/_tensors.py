"""Finds tensors in whatever a module takes, returns or stores."""

from collections import deque
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, ModuleType, FunctionType, MethodType)
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))
_MOST_SIDE_ITEMS = 2000  # an argument or attribute may lead to a whole trainer or dataset


def find_tensors(value: Any, objects_deep: int = 4, most_items: int | None = None) -> list[torch.Tensor]:
    """Searches containers, dataclasses and plain objects: nearest first, and each container from its newest item."""
    if isinstance(value, torch.Tensor):
        return [value]
    found, seen = [], set()
    queue = [(value, 0)]
    for item, depth in islice(queue, most_items):
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            found.append(item)
            continue
        if isinstance(item, (tuple, list, deque, dict)):
            children = reversed(dict.values(item) if isinstance(item, dict) else item)
            queue.extend((child, depth) for child in islice(children, most_items))
        if type(item) not in (tuple, list, dict) and depth < objects_deep:
            queue.extend((child, depth + 1) for child in _attributes(item))
    return found


def find_side_results(module: nn.Module, inputs: Any) -> list[torch.Tensor]:
    """Tensors also leave a forward through a cache that was passed in, or an attribute such as `self.aux_loss`."""
    stored = [value for name, value in vars(module).items() if name not in _EVERY_MODULE_HAS]
    return find_tensors([*stored, *module.buffers(recurse=False), *inputs], most_items=_MOST_SIDE_ITEMS)


def _attributes(item: Any) -> list[Any]:
    slots = [vars(cls).get("__slots__", ()) for cls in type(item).__mro__]
    names = [name for group in slots for name in ([group] if isinstance(group, str) else group)]
    values = [getattr(item, name, None) for name in names if not name.startswith("__")]
    attributes = getattr(item, "__dict__", None)
    return [*values, *attributes.values()] if isinstance(attributes, dict) else values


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
