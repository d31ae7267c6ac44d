"""Stops autograd's saved tensors from keeping gathered weights alive.

[Note: saved weights]
Releasing a weight empties the parameter. A node that saved the parameter itself sees the data go and come back.
But `x @ w.t()` saves a view of the gathered data, and `x @ w.float()` saves a copy, and both would live until
backward. So when a call returns, each such tensor is replaced with a recipe, from which backward builds it again
out of the regathered weight. This is local to a rank, because the call gathers that weight in backward anyway.

FSDP2 shrinks the storage under the views instead. That would also empty the views that the user's code has kept.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._compat.torch_internals import Node
from zero3_ckpt._core.calls import graph
from zero3_ckpt._core.calls.backward import BackwardCalls
from zero3_ckpt._core.calls.casts import Cast, CastChecks
from zero3_ckpt._core.calls.records import Call
from zero3_ckpt._core.param import AVAILABLE, ShardedParam
from zero3_ckpt._errors import Zero3CkptError


@dataclass(slots=True)
class _Recipe:
    """A strided view of the weight's elements, after a cast to `dtype`. Autograd saves it in place of the tensor."""

    call: Call
    backward: BackwardCalls
    weight: ShardedParam
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    times_stepped: int
    cast: Cast | None

    def pack(self, tensor: Tensor) -> "_Recipe":
        return self

    @torch_internals.never_compile
    def rebuild(self) -> Tensor:
        if self.times_stepped != self.weight.times_stepped:
            raise _changed_by_a_step(self.weight)  # Autograd checks no version of a tensor that is under hooks.
        if self.cast is not None and self.cast.original is not None:
            return self.cast.original
        is_held = self.call.times_open == 1
        data = torch_internals.get_data(self.weight.parameter) if is_held else _unpack_whole(self.backward, self.weight)
        data = data.contiguous().to(self.dtype)
        return data.as_strided(self.shape, self.stride, data.storage_offset() + self.offset)


def replace(call: Call, exits: list[Node], backward: BackwardCalls, casts: CastChecks) -> None:
    """Replaces what the call's nodes saved of its weights."""
    if not torch_internals.CAN_INSPECT_SAVED_TENSORS or torch_internals.in_func_transform():
        return
    weights = [weight for weight in call.weights if not (weight.parameter.ds_persist or weight.edits.is_edited)]
    # The user's GatheredParameters has ended by the time of backward, so a node has to ask for these itself.
    of_user = {id(w.parameter): w for w in call.gathered_by_user if w not in weights and not w.parameter.ds_persist}
    if not (weights or of_user):
        return
    assert call.end is not None
    by_storage, by_size = _index(weights)
    nodes = graph.walk(exits, call.start, call.end, {})
    for position, slot in enumerate(torch_internals.saved_slots(nodes)):
        tensor = slot.data
        if type(tensor) is not Tensor:
            if id(tensor) in of_user and slot.unpack_hook is None:
                slot.register_hooks(partial(_pack_whole, of_user[id(tensor)]), partial(_unpack_whole, backward))
        elif tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            if storage._cdata in by_storage:
                if _can_be_rebuilt(slot, tensor):
                    weight = by_storage[storage._cdata]
                    _save_recipe(slot, tensor, call, backward, weight, _offset_in(weight, tensor))
            elif (size := storage.nbytes() // tensor.itemsize) in by_size and _can_be_rebuilt(slot, tensor):
                place = (position, size, tensor.dtype)
                cast = casts.identify(tensor, by_size[size], call.group.casts if call.group else {}, place)
                if cast is not None:
                    _save_recipe(slot, tensor, call, backward, cast.weight, int(tensor.storage_offset()), cast)
                    torch.clear_autocast_cache()  # It would keep the cast until the autocast block ends.
    casts.call_ended()


def _index(weights: list[ShardedParam]) -> tuple[dict[int, ShardedParam], dict[int, list[ShardedParam]]]:
    """The weights by their storage, which a view shares, and by their size, which a cast shares."""
    by_storage = {}
    by_size = defaultdict(list)
    for weight in weights:
        parameter = weight.parameter
        if parameter.ds_status is AVAILABLE and parameter.is_contiguous():
            by_size[weight.size].append(weight)
            # A lone rank's weights are their own shards, and cost nothing to keep.
            if weight.ranks > 1 or parameter.data_ptr() != parameter.ds_tensor.data_ptr():
                by_storage[parameter.untyped_storage()._cdata] = weight
    return by_storage, by_size


def _can_be_rebuilt(slot: Any, tensor: Tensor) -> bool:
    """A slot takes only one pair of hooks, and a recipe describes only a plain strided view."""
    return slot.unpack_hook is None and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def _save_recipe(
    slot: Any,
    tensor: Tensor,
    call: Call,
    backward: BackwardCalls,
    weight: ShardedParam,
    offset: int | None,
    cast: Cast | None = None,
) -> None:
    if offset is not None:
        recipe = _Recipe(
            call, backward, weight, tensor.dtype, tensor.shape, tensor.stride(), offset, weight.times_stepped, cast
        )
        slot.register_hooks(recipe.pack, _Recipe.rebuild)


def _changed_by_a_step(weight: ShardedParam) -> Zero3CkptError:
    """The message begins as torch's own does."""
    return Zero3CkptError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: an optimizer "
        f"step has changed {weight.name} since the forward. Run this backward before the step, or repeat its forward."
    )


def _offset_in(weight: ShardedParam, view: Tensor) -> int | None:
    """Where the view starts, provided that it lies within the weight. Some fetches put several into one storage."""
    offset = int(view.storage_offset() - weight.parameter.storage_offset())
    strides = view.stride()
    last = offset + sum(map(operator.mul, view.shape, strides)) - sum(strides)
    return offset if view.dtype == weight.parameter.dtype and 0 <= offset <= last < weight.size else None


def _pack_whole(weight: ShardedParam, _: Tensor) -> ShardedParam:
    return weight


@torch_internals.never_compile
def _unpack_whole(backward: BackwardCalls, weight: ShardedParam) -> Tensor:
    if not backward.hold_for_running_node(weight):
        raise Zero3CkptError(
            f"A tensor that autograd saved from {weight.name} was read outside backward, where ZeRO-3 has not "
            "gathered it. Read the parameter itself instead."
        )
    return weight.parameter.detach()
