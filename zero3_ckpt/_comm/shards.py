"""Writes changes to a gathered weight back to this rank's shard and master copy. Nothing here starts a collective."""

import operator
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm import bits, masters, nvme
from zero3_ckpt._errors import EDIT_REMEDY, Zero3CkptWarning
from zero3_ckpt._weights import AVAILABLE, Weight

WHILE_EMPTY = "while ZeRO-3 had released it, and so changed an empty tensor"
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


def dtype_in_transit(weight: Weight) -> torch.dtype:
    """DeepSpeed's autocast has some weights gathered in a narrower dtype than that of their shards."""
    return weight.parameter.__dict__.get("comm_dtype", weight.parameter.ds_tensor.dtype)


def own_shard(weight: Weight) -> Tensor:
    """This rank's shard, without its padding."""
    shard = weight.parameter.ds_tensor
    return shard if weight.own_size == weight.shard_size else shard[: weight.own_size]


def own_slice(weight: Weight) -> Tensor:
    """The part of the gathered weight that this rank's shard stands for."""
    return weight.parameter.reshape(-1).narrow(0, weight.own_start, weight.own_size)


@_torch.housekeeping
def copy_to_shards(weights: Sequence[Weight], slices: Sequence[Tensor]) -> None:
    """For plain weights. It does not look for changes, so the host need not wait."""
    bits.copy([own_shard(weight) for weight in weights], slices)


@_torch.housekeeping
def copy_to_shards_if(condition: Tensor, weights: Sequence[Weight], slices: Sequence[Tensor]) -> None:
    """Like `copy_to_shards`, with a condition that lies on the device. It takes a kernel for each weight."""
    for weight, values in zip(weights, slices, strict=True):
        shard = bits.as_integers(own_shard(weight))
        torch.where(condition, bits.as_integers(values), shard, out=shard)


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
        weight.has_unstored_edit = False
        weight.checksums = None
        weight.slice_before_edits = None


@_torch.housekeeping
def store_edited_elements(weight: Weight) -> None:
    """Like `store`, for a copy that has stayed gathered for long. Its shard may have been written meanwhile."""
    parameter, before = weight.parameter, weight.slice_before_edits
    if before is None:
        store(weight)
        return
    data, values = parameter.data, own_slice(weight).clone()
    is_edited = bits.as_integers(values) != bits.as_integers(before[: weight.own_size])
    merged = torch.where(is_edited, bits.as_integers(values), bits.as_integers(own_shard(weight).to(data.device)))
    parameter.data = data.clone(memory_format=torch.contiguous_format)
    try:
        bits.as_integers(own_slice(weight)).copy_(merged)
        store(weight)
    finally:
        parameter.data = data
    weight.slice_before_edits = values


@_torch.housekeeping
def update_masters(weight: Weight) -> None:
    """Call this before the shard is written. See [Note: master copies]."""
    nvme.read_back([weight])
    if masters.optimizers_of(weight) and weight.parameter.numel() == weight.size:
        shard = own_shard(weight)
        values = own_slice(weight).to(shard.dtype)
        if values.data_ptr() == shard.data_ptr():
            masters.write(weight, shard)  # A lone rank has edited the shard itself.
        elif (is_changed := bits.as_integers(values) != bits.as_integers(shard.to(values.device))).any():
            masters.write(weight, values, is_changed)


@_torch.housekeeping
def differs_from_shard(weight: Weight) -> bool:
    """Whether this rank's slice has changed by more than adding and subtracting a term would. If in doubt, it has."""
    if not is_exact(weight) or weight.parameter.numel() != weight.size:
        return True
    values, shard = own_slice(weight), own_shard(weight).to(weight.parameter.device)
    if not bits.differ(values, shard):
        return False
    if not shard.is_floating_point():
        return True
    rounding = 2 * torch.finfo(shard.dtype).eps * shard.float().abs().max()
    return not bool((values.float() - shard.float()).abs().max() <= rounding)


def warn_of_lost_writes(weights: Iterable[Weight], how: str) -> None:
    """Warns once for each way of losing a write. A write through `.data` leaves no trace, and goes unnoticed."""
    if changed := [weight for weight in weights if weight.parameter._version != weight.version]:
        for weight in changed:
            weight.version = weight.parameter._version
        if how not in _warned:
            _warned.add(how)
            message = f"Your code changed {changed[0].name} in place {how}. That change is lost. {EDIT_REMEDY}"
            warnings.warn(message, Zero3CkptWarning, stacklevel=1)
