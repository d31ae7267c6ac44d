"""Writes changes to a gathered weight back to this rank's shard and master copy. Nothing here starts a collective."""

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm import nvme
from zero3_ckpt._errors import EDIT_REMEDY, Zero3CkptWarning
from zero3_ckpt._weights import AVAILABLE, Weight

WHILE_EMPTY = "while ZeRO-3 had released it, and so changed an empty tensor"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_warned: set[str] = set()

index_of = operator.attrgetter("index")


def is_exact(weight: Weight) -> bool:
    """Whether its gathered values are those of the shards. Quantization and autocast's gathers round them."""
    parameter = weight.parameter
    attributes, dtype = parameter.__dict__, parameter.dtype
    return parameter.ds_tensor.dtype == dtype and ("comm_dtype" not in attributes or attributes["comm_dtype"] == dtype)


def is_quantized(weight: Weight) -> bool:
    return weight.parameter.ds_tensor.__dict__.get("ds_quant_scale") is not None


def is_plain(weight: Weight) -> bool:
    """Whether it is exact, and this rank has just one shard of it, in memory."""
    parameter = weight.parameter
    return parameter.nvme_swapper is None and parameter.ds_zero_param_process_group is None and is_exact(weight)


def bits(tensor: Tensor) -> Tensor:
    """Packed quantized weights hold NaN patterns, which compare equal only as integers."""
    return tensor.view(_INTEGERS[min(tensor.itemsize, 8)])


def fingerprint(vectors: list[Tensor]) -> Tensor:
    """The sum of their bytes, taken eight at a time. Unlike a sum of floats, it is exact."""
    if len({vector.dtype for vector in vectors}) > 1:
        vectors = [vector.view(torch.uint8) for vector in vectors]
    first, size = vectors[0], sum([vector.shape[0] for vector in vectors])
    per_word = max(1, 8 // first.itemsize)
    if len(vectors) == 1 and size % per_word == first.storage_offset() % per_word == 0:
        return first.view(torch.int64).sum()
    words = first.new_zeros(-(size * first.itemsize // -8), dtype=torch.int64)
    torch.cat(vectors, out=words.view(first.dtype)[:size])
    return words.sum()


def own_slice(weight: Weight) -> Tensor:
    """The part of the gathered weight that this rank's shard stands for."""
    return weight.parameter.reshape(-1).narrow(0, weight.own_start, weight.own_size)


@_torch.housekeeping
def copy_to_shards(weights: Sequence[Weight], slices: Sequence[Tensor]) -> None:
    """For plain weights. It does not look for changes, so the host need not wait."""
    own = [weight.parameter.ds_tensor for weight in weights]
    own = [s if w.own_size == w.shard_size else s[: w.own_size] for w, s in zip(weights, own, strict=True)]
    torch._foreach_copy_(own, list(slices))


@_torch.housekeeping
def store(weight: Weight) -> None:
    """Makes any change to a gathered weight last. The weight stays gathered."""
    parameter = weight.parameter
    update_masters(weight)
    data, holders = parameter.data, set(weight.holders)
    weight.holders.clear()
    try:
        weight.partition(has_been_updated=True)
    finally:
        weight.holders.update(holders)
        parameter.data, parameter.ds_status, weight.version = data, AVAILABLE, parameter._version


@_torch.housekeeping
def update_masters(weight: Weight) -> None:
    """Call this before the shard is written. Only changed elements are written, so the rest keep their precision."""
    nvme.read_back([weight])
    if _optimizers_of(weight) and weight.parameter.numel() == weight.size:
        shard = weight.parameter.ds_tensor[: weight.own_size]
        values = own_slice(weight).to(shard.dtype)
        if values.data_ptr() == shard.data_ptr():
            copy_shard_to_masters(weight)  # A lone rank has edited the shard itself.
        elif (is_changed := bits(values) != bits(shard.to(values.device))).any():
            for optimizer in _optimizers_of(weight):
                _write_master(optimizer, weight, values, is_changed)


@_torch.housekeeping
def copy_shard_to_masters(weight: Weight) -> None:
    for optimizer in _optimizers_of(weight):
        _write_master(optimizer, weight, weight.parameter.ds_tensor[: weight.own_size], None)


def _optimizers_of(weight: Weight) -> list[Any]:
    if weight.runtimes:
        return [step.optimizer for step in weight.steps]
    stock = getattr(weight.parameter, "_z3_optimizer", None)
    return [stock] if stock is not None and stock.get_param_id(weight.parameter) in stock.grad_position else []


def _write_master(optimizer: Any, weight: Weight, values: Tensor, is_changed: Tensor | None) -> None:
    """Without `is_changed`, an element counts as changed if the master does not round to it."""
    parameter, requires_grad = weight.parameter, weight.parameter.requires_grad
    parameter.requires_grad = True  # DeepSpeed passes over a parameter that is frozen for the moment.
    try:
        master = optimizer.get_local_fp32_param(parameter).clone()
        real, values = master[: weight.own_size], values.to(master.device)
        is_changed = real.to(values.dtype) != values if is_changed is None else is_changed.to(master.device)
        real.copy_(torch.where(is_changed, values, real))
        optimizer.set_local_hp_param(master, parameter)
    finally:
        parameter.requires_grad = requires_grad


def warn_of_lost_writes(weights: Iterable[Weight], how: str) -> None:
    """Warns once for each way of losing a write. A write through `.data` leaves no trace, and goes unnoticed."""
    if changed := [weight for weight in weights if weight.parameter._version != weight.version]:
        for weight in changed:
            weight.version = weight.parameter._version
        if how not in _warned:
            _warned.add(how)
            message = f"Your code changed {changed[0].name} in place {how}. That change is lost. {EDIT_REMEDY}"
            warnings.warn(message, Zero3CkptWarning, stacklevel=1)
