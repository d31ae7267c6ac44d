"""Carries an edit of a trained weight over to the optimizer's master copy, which would otherwise undo it.

[Note: master copies]
A float32 master holds progress that is too small to show in a 16-bit weight, and an edit must not cost that.
So only the elements that changed are written. A loop may also swap an average in for validation and then out again,
which changes every element twice. So a master's values from before its first edit stay on the host until the next
step. An element gets its old master again if that rounds to exactly the new value, so a master always agrees with its
weight.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import bits, readback

# These are attributes of the optimizer. The first has, by ds_id, each edited master's values from before its first
# edit, or None if they have the weight's dtype, so that nothing can be lost. For each master that the user's code
# has set itself, the second has the checksum of its shard at that time, or None if that was swapped out.
_OLD_VALUES = "_zero3_ckpt_edited_masters"
_ASSIGNED = "_zero3_ckpt_assigned_masters"


@outside_modes
def write(optimizer: Any, parameter: Any, values: Tensor, is_changed: Tensor | None = None) -> None:
    """`values` is this rank's slice. Without `is_changed`, an element has changed if its master rounds to another."""
    if not len(values):
        return
    padded = read(optimizer, parameter).clone()
    master = padded[: len(values)]
    values = readback.to_device(values, master.device)
    if is_changed is None:
        is_changed = ~_rounds_to(master, values)

    records = vars(optimizer).setdefault(_OLD_VALUES, {})
    edited = torch.where(is_changed.to(master.device), values, master)
    if parameter.ds_id not in records:
        records[parameter.ds_id] = None if master.dtype == values.dtype else readback.to_host(master, copy=True)
    elif (old_values := records[parameter.ds_id]) is not None:
        old = old_values.to(master.device)
        edited = torch.where(_rounds_to(old, values), old, edited)
    master.copy_(edited)
    replace(optimizer, parameter, padded)


@outside_modes
def replace(optimizer: Any, parameter: Any, padded: Tensor) -> None:
    """Sets this rank's shard of the master copy."""
    with _as_trainable(parameter):
        optimizer.set_local_hp_param(padded, parameter)
    vars(optimizer).get(_ASSIGNED, {}).pop(parameter.ds_id, None)
    place = place_in_flat_buffer(optimizer, parameter)
    if place is not None and place.dtype != parameter.ds_tensor.dtype:
        # The shard has left that buffer for a cast, but `refresh_fp32_params` would read it there.
        place.copy_(readback.to_device(padded, place.device))


@outside_modes
def read(optimizer: Any, parameter: Any) -> Tensor:
    """This rank's shard of the master copy, with its padding."""
    with _as_trainable(parameter):
        return optimizer.get_local_fp32_param(parameter)


def place_in_flat_buffer(optimizer: Any, parameter: Any) -> Tensor | None:
    """Where the optimizer keeps the parameter's shard. This is None while that buffer is not in memory."""
    sub_group, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
    buffers = optimizer.fp16_partitioned_groups_flat  # `offload_states` empties this list.
    flat = buffers[sub_group] if buffers else None
    return None if flat is None or len(flat) < offset + size else flat[offset : offset + size]


@outside_modes
def follow_shard(optimizer: Any, parameter: Any, shard: Tensor) -> Tensor | None:
    """Edits the master wherever it does not round to the shard, unless it is newer. Returns what that replaces."""
    if _is_newer_than(shard, optimizer, parameter):
        return None
    padded = read(optimizer, parameter).clone()
    values = readback.to_device(shard, padded.device)
    if readback.to_python(_rounds_to(padded[: len(shard)], values).all()):
        return None
    write(optimizer, parameter, values)
    return padded


@outside_modes
def note_assignment(optimizer: Any, parameter: Any, shard: Tensor | None) -> None:
    vars(optimizer).setdefault(_ASSIGNED, {})[parameter.ds_id] = None if shard is None else bits.checksum(shard)


def _is_newer_than(shard: Tensor, optimizer: Any, parameter: Any) -> bool:
    """Whether the user's code has set the master, and the shard still has the values that it had then."""
    assigned = vars(optimizer).get(_ASSIGNED, {})
    if parameter.ds_id not in assigned:
        return False
    before = assigned[parameter.ds_id]
    return before is None or readback.equal(before.to(shard.device), bits.checksum(shard))


def forget_edits(optimizer: Any) -> None:
    """Call this when the optimizer replaces its masters, by a step or from a checkpoint."""
    vars(optimizer).pop(_OLD_VALUES, None)
    vars(optimizer).pop(_ASSIGNED, None)


@contextmanager
def _as_trainable(parameter: Any) -> Iterator[None]:
    """DeepSpeed passes over a parameter that is frozen for the moment."""
    if parameter.requires_grad:
        yield
        return
    parameter.requires_grad = True
    try:
        yield
    finally:
        parameter.requires_grad = False


def _rounds_to(master: Tensor, values: Tensor) -> Tensor:
    return bits.as_integers(master.to(values.dtype)) == bits.as_integers(values)
