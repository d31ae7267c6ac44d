"""Stops autograd's saved tensors from keeping gathered weights alive.

[Note: saved weights]
Releasing a weight empties the parameter. A node that saved the parameter itself sees the data go and come back.
But `x @ w.t()` saves a view of the gathered data, and `x @ w.float()` saves a copy, and both would live until
backward. So when a call returns, each such tensor is replaced with a recipe, from which backward builds it again
out of the regathered weight. This is local to a rank, because the call gathers that weight in backward anyway.

FSDP2 shrinks the storage under the views instead. That would also empty the views that the user's code has kept.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm import bits
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._lifetime import graph
from zero3_ckpt._lifetime.edits import Edits
from zero3_ckpt._lifetime.records import Call
from zero3_ckpt._torch import Node
from zero3_ckpt._weights import AVAILABLE, Weight

_MOST_NODES_IN_A_CAST = 4  # One is the cast, and the others are views such as a transpose.
Hold = Callable[[Weight], bool]


@dataclass(slots=True)
class _Recipe:
    """A strided view of the weight's elements, after a cast to `dtype`."""

    call: Call
    hold: Hold
    weight: Weight
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def pack(self, _: Tensor) -> "_Recipe":
        return self

    def rebuild(self) -> Tensor:
        data = self.weight.parameter.data if self.call.times_open == 1 else _unpack_whole(self.hold, self.weight)
        data = data.contiguous() if data.dtype == self.dtype else data.contiguous().to(self.dtype)
        return data.as_strided(self.shape, self.stride, data.storage_offset() + self.offset)


def replace(call: Call, exits: list[Node], hold: Hold, edits: Edits) -> None:
    """Replaces what the call's nodes saved of its weights. In backward, `hold` gathers one that is missing."""
    weights = [w for w in call.weights if not (w.parameter.ds_persist or w.is_edited)]
    if not (weights or call.gathered_by_user) or not _torch.CAN_INSPECT_SAVED_TENSORS or _torch.in_func_transform():
        return
    assert call.end is not None
    by_storage: dict[int, Weight] = {}
    by_size: dict[int, list[Weight]] = defaultdict(list)
    for weight in weights:
        parameter = weight.parameter
        if parameter.ds_status is AVAILABLE and parameter.is_contiguous():
            by_size[weight.size] += [weight]
            # A lone rank's weights are their own shards, and cost nothing to keep.
            if weight.ranks > 1 or parameter.data_ptr() != parameter.ds_tensor.data_ptr():
                by_storage[parameter.untyped_storage()._cdata] = weight
    # The user's GatheredParameters has ended by the time of backward, so the node has to ask for these itself.
    of_user = {id(w.parameter): w for w in call.gathered_by_user if w not in weights and not w.parameter.ds_persist}
    for number, node in graph.walk(exits, call.start, call.end, {}):
        for name, slot, tensor in _saved_by(node) if _torch.saved_slot_names(node.__class__) else ():
            if of_user and id(tensor) in of_user:
                slot.register_hooks(partial(_pack_whole, of_user[id(tensor)]), partial(_unpack_whole, hold))
            if tensor.__class__ is not Tensor or tensor.layout is not torch.strided or tensor.is_nested:
                continue
            storage = tensor.untyped_storage()
            if storage._cdata in by_storage:
                found: Weight | None = by_storage[storage._cdata]
                offset = _offset_in(by_storage[storage._cdata], tensor)
            elif (size := storage.nbytes() // tensor.itemsize) in by_size:
                place = (number - call.start, name, size, tensor.dtype)
                found = _cast_from(by_size[size], tensor, call.unit.casts if call.unit else {}, place, edits)
                offset = int(tensor.storage_offset())
            else:
                continue
            if found is not None and offset is not None and not (tensor.is_conj() or tensor.is_neg()):
                recipe = _Recipe(call, hold, found, tensor.dtype, tensor.shape, tensor.stride(), offset)
                slot.register_hooks(recipe.pack, _Recipe.rebuild)
                if recipe.dtype != found.parameter.dtype:
                    torch.clear_autocast_cache()  # It would keep the cast until the autocast block ends.


def _saved_by(node: Node) -> list[tuple[str, Any, Tensor]]:
    """Each tensor that the node saved, with the slot that holds it. Those already under hooks are left out."""
    found = []
    for name in _torch.saved_slot_names(node.__class__):
        try:
            slots = node.__getattribute__(name)
        except RuntimeError:
            continue  # A backward has freed them.
        for slot in slots if slots.__class__ in (tuple, list) else (slots,):
            if slot is not None and slot.unpack_hook is None and (tensor := slot.data) is not None:
                found += [(name, slot, tensor)]
    return found


def _offset_in(weight: Weight, view: Tensor) -> int | None:
    """Where the view starts, provided that it lies within the weight. Some fetches put several into one storage."""
    offset = int(view.storage_offset() - weight.parameter.storage_offset())
    last = offset
    for size, stride in zip(view.shape, view.stride(), strict=True):
        last += (size - 1) * stride
    return offset if view.dtype == weight.parameter.dtype and 0 <= offset <= last < weight.size else None


def _cast_from(
    weights: list[Weight], tensor: Tensor, known: dict[Any, Weight | None], place: Any, edits: Edits
) -> Weight | None:
    """The weight whose elements the tensor's storage holds, in another dtype. See [Note: edits in forward]."""
    weights = [w for w in weights if w.parameter.dtype != tensor.dtype and w.parameter.device == tensor.device]
    if not weights or not tensor.is_floating_point():
        return None
    if (base := _torch.base_of(tensor)).requires_grad:
        source = _leaf_behind(base.grad_fn)
        weights = [weight for weight in weights if weight.parameter is source]
    if not weights or (place in known and known[place] is None):
        return None
    if len(weights) == 1 and known.get(place) is weights[0]:
        edits.check_later(_differs(tensor, weights[0]), partial(_stop_rebuilding, known, place, weights[0]))
        return weights[0]
    # A frozen weight's cast has no edge in the graph. If several weights could be its source, only values can tell.
    weights.sort(key=lambda weight: weight is not known.get(place))
    known[place] = next((weight for weight in weights if not _differs(tensor, weight)), None)
    return known[place]


@_torch.housekeeping
def _differs(cast: Tensor, weight: Weight) -> Tensor:
    stored = cast.as_strided((weight.size,), (1,), 0)
    return bits.differ(stored, weight.parameter.view(-1).to(cast.dtype))


def _stop_rebuilding(known: dict[Any, Weight | None], place: Any, weight: Weight) -> Weight:
    known[place] = None
    return weight


def _leaf_behind(node: Node) -> Tensor | None:
    """The tensor at the end of a short chain of one-input nodes."""
    for _ in range(_MOST_NODES_IN_A_CAST):
        if node is None or len(node.next_functions) != 1:
            break
        node = node.next_functions[0][0]
    return graph.leaf_of(node)


def _pack_whole(weight: Weight, _: Tensor) -> Weight:
    return weight


def _unpack_whole(hold: Hold, weight: Weight) -> Tensor:
    if not hold(weight):
        raise Zero3CkptError(
            f"A tensor that autograd saved from {weight.name} was read outside backward, where ZeRO-3 has not "
            "gathered it. Read the parameter inside `with zero3_ckpt.whole_weights():` instead."
        )
    return weight.parameter.detach()
