"""Stops autograd's saved tensors from keeping gathered weights alive.

[Note: saved weights]
Releasing a weight empties the parameter. A node that saved the parameter itself sees the data go and come back.
But `x @ w.t()` saves a view of the gathered data, and `x @ w.float()` saves a copy, and both would live until
backward. So when a call returns, each such tensor is replaced with a recipe, from which backward builds it again
out of the regathered weight. This is local to a rank, because the call gathers that weight in backward anyway.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._lifetime import graph
from zero3_ckpt._lifetime.records import Call
from zero3_ckpt._torch import Node
from zero3_ckpt._weights import Weight

_MOST_NODES_IN_A_CAST = 4  # One is the cast, and the others are views such as a transpose.


@dataclass(slots=True)
class _Recipe:
    """A strided view of the weight's elements, after a cast to `dtype`."""

    weight: Weight
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def pack(self, _: Tensor) -> "_Recipe":
        return self


def replace(call: Call, exits: list[Node], hold: Callable[[Weight], bool]) -> None:
    """Replaces what the call's nodes saved of its weights. In backward, `hold` gathers one that is missing."""
    weights = [weight for weight in call.weights if not weight.persistent]
    if not (weights or call.gathered_by_user) or not _torch.CAN_INSPECT_SAVED_TENSORS or _torch.in_func_transform():
        return
    assert call.end is not None
    # The user's GatheredParameters has ended by the time of backward, so the node has to ask for these itself.
    of_user = {id(w.parameter): w for w in call.gathered_by_user if w not in weights and not w.persistent}
    for node in graph.walk(exits, call.start, call.end, set()):
        for tensor, slot in _torch.saved_tensors(node):
            if id(tensor) in of_user:
                slot.register_hooks(partial(_pack_whole, of_user[id(tensor)]), partial(_unpack_whole, hold))
            elif type(tensor) is Tensor and (recipe := _recipe_for(tensor, weights)) is not None:
                slot.register_hooks(recipe.pack, partial(_rebuild, hold))
                if recipe.dtype != recipe.weight.parameter.dtype:
                    torch.clear_autocast_cache()  # It would keep the cast until the autocast block ends.


def _recipe_for(tensor: Tensor, weights: list[Weight]) -> _Recipe | None:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
        return None
    for weight in weights:
        parameter = weight.parameter
        if tensor.device != parameter.device or not parameter.is_contiguous():
            continue
        if tensor.dtype == parameter.dtype:
            # On one rank, and with some fetches, several parameters lie in one storage.
            offset = (tensor.data_ptr() - parameter.data_ptr()) // tensor.itemsize
            if not 0 <= offset < weight.size or offset + _span(tensor) > weight.size:
                continue
        elif _is_cast_of(tensor, weight):
            offset = int(tensor.storage_offset())
        else:
            continue
        return _Recipe(weight, tensor.dtype, tensor.shape, tensor.stride(), offset)
    return None


def _span(tensor: Tensor) -> int:
    """The number of elements from its first to its last."""
    return 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])


def _is_cast_of(tensor: Tensor, weight: Weight) -> bool:
    """Whether the tensor's storage holds exactly the weight's elements, in the tensor's dtype."""
    parameter, base = weight.parameter, _torch.base_of(tensor)
    if not tensor.is_floating_point() or tensor.untyped_storage().nbytes() != weight.size * tensor.itemsize:
        return False
    if base.requires_grad:
        nodes = _nodes_back_to(parameter, base.grad_fn)
        if not nodes:
            return False
        if nodes == ["ToCopyBackward0"] and _torch.version(base) == 0 and base.is_contiguous():
            return True
    # A frozen weight's cast has no edge in the graph, so only its values can tell. On a GPU this waits for them.
    stored = tensor.detach().as_strided((weight.size,), (1,), 0)
    return torch.equal(stored.view(torch.uint8), parameter.detach().view(-1).to(tensor.dtype).view(torch.uint8))


def _nodes_back_to(parameter: Tensor, node: Node) -> list[str]:
    """The names along a short chain of one-input nodes that ends at the parameter. Empty if there is none."""
    names: list[str] = []
    while node is not None and len(node.next_functions) == 1 and len(names) < _MOST_NODES_IN_A_CAST:
        names.append(node.name())
        node = node.next_functions[0][0]
    return names if graph.leaf_of(node) is parameter else []


def _pack_whole(weight: Weight, _: Tensor) -> Weight:
    return weight


def _unpack_whole(hold: Callable[[Weight], bool], weight: Weight) -> Tensor:
    if not hold(weight):
        raise Zero3CkptError(
            f"A tensor that autograd saved from {weight.name} was read outside backward, where ZeRO-3 has not "
            "gathered it. Read the parameter inside deepspeed.zero.GatheredParameters instead."
        )
    return weight.parameter.detach()


def _rebuild(hold: Callable[[Weight], bool], recipe: _Recipe) -> Tensor:
    data = _unpack_whole(hold, recipe.weight).contiguous().to(recipe.dtype)
    return data.as_strided(recipe.shape, recipe.stride, data.storage_offset() + recipe.offset)
