"""Carries an edit of a trained weight over to the optimizer's master copy, which would otherwise undo it.

[Note: master copies]
A float32 master holds progress that is too small to show in a 16-bit weight, and an edit must not cost that.
So only the elements that changed are written. A loop may also swap an average in for validation and then out again,
which changes every element twice. So a master's values from before its first edit stay on the host until the next
step, and an element that is edited back gets its old value again.
"""

from typing import Any

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm import bits
from zero3_ckpt._weights import Weight

_BEFORE_EDITS = "_zero3_ckpt_masters_before_edits"  # The optimizer's attribute that has them, by the weight's index.


def optimizers_of(weight: Weight) -> list[Any]:
    if weight.runtimes:
        return [step.optimizer for step in weight.steps]
    stock = getattr(weight.parameter, "_z3_optimizer", None)
    return [stock] if stock is not None and stock.get_param_id(weight.parameter) in stock.grad_position else []


@_torch.housekeeping
def write(weight: Weight, values: Tensor, is_changed: Tensor | None = None) -> None:
    """`values` is this rank's slice. Without `is_changed`, an element has changed if its master rounds to another."""
    parameter = weight.parameter
    requires_grad = parameter.requires_grad
    parameter.requires_grad = True  # DeepSpeed passes over a parameter that is frozen for the moment.
    try:
        for optimizer in optimizers_of(weight):
            _write_one(optimizer, weight, values, is_changed)
    finally:
        parameter.requires_grad = requires_grad


def forget_old_values(optimizer: Any) -> None:
    """Call this when the optimizer replaces its masters, by a step or from a checkpoint."""
    vars(optimizer).pop(_BEFORE_EDITS, None)


def _write_one(optimizer: Any, weight: Weight, values: Tensor, is_changed: Tensor | None) -> None:
    padded = optimizer.get_local_fp32_param(weight.parameter).clone()
    master = padded[: weight.own_size]
    values = values.to(master.device)
    rounded = master.to(values.dtype)
    if is_changed is None:
        is_changed = bits.as_integers(rounded) != bits.as_integers(values)

    before_edits = vars(optimizer).setdefault(_BEFORE_EDITS, {})
    if weight.index in before_edits:
        old = before_edits[weight.index].to(master.device)
        values = torch.where(old.to(values.dtype) == values, old, values)
    elif not torch.equal(rounded.to(master.dtype), master):
        before_edits[weight.index] = master.to("cpu", copy=True)

    master.copy_(torch.where(is_changed.to(master.device), values, master))
    optimizer.set_local_hp_param(padded, weight.parameter)
