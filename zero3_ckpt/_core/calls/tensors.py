"""Finds tensors in whatever a module takes, returns or stores."""

import sys
from collections import deque
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from torch import Tensor, nn

from zero3_ckpt._compat.engines import MODULE_ATTRIBUTES

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, ModuleType, FunctionType, MethodType)
# None of the attributes that torch and DeepSpeed give every module holds a result.
_EVERY_MODULE_HAS = frozenset(vars(nn.Module())) | MODULE_ATTRIBUTES
# An argument or an attribute may lead to a whole trainer or dataset, so that search is bounded.
_MOST_SIDE_ITEMS = 2000
# A container longer than any model is deep holds data or a history. Only its newest items can be this call's results.
_LONG_CONTAINER = 256
_NEWEST_ITEMS = 8


def find_tensors(value: Any, objects_deep: int = 4, most_items: int | None = None) -> list[Tensor]:
    """Searches containers, dataclasses and plain objects: nearest first, and each container from its newest item."""
    if isinstance(value, Tensor):
        return [value]
    found = []
    seen = set()
    queue = [(value, 0)]
    for item, depth in queue:
        if isinstance(item, _OPAQUE) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append(item)
            continue
        room = (most_items or sys.maxsize) - len(queue)
        if room <= 0:
            continue
        if isinstance(item, (tuple, list, deque, dict)):
            if most_items and len(item) > _LONG_CONTAINER:
                room = _NEWEST_ITEMS
            children = reversed(dict.values(item) if isinstance(item, dict) else item)
            queue += [(child, depth) for child in islice(children, room)]
        if type(item) not in (tuple, list, dict) and depth < objects_deep:
            queue += [(child, depth + 1) for child in _attributes(item)]
    return found


def find_side_results(module: nn.Module, inputs: Any) -> list[Tensor]:
    """Tensors also leave a forward through a cache that was passed in, or an attribute such as `self.aux_loss`."""
    stored = [value for name, value in vars(module).items() if name not in _EVERY_MODULE_HAS]
    return find_tensors([*stored, *module._buffers.values(), *inputs], most_items=_MOST_SIDE_ITEMS)


def with_aliases(output: Any, chosen: list[Tensor]) -> Any:
    """The output, with an `Alias` in place of each chosen tensor that lies in containers which can be rebuilt."""
    if not chosen:
        return output
    identities = set(map(id, chosen))
    return apply_to_tensors_only(lambda tensor: Alias.apply(tensor) if id(tensor) in identities else tensor, output)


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
    def forward(tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]
