"""Keeps gathered weights from one call of a model to the next, where the user's code cannot see them.

[Note: the cache]
Between calls, a weight that is kept looks released: it is empty and NOT_AVAILABLE, and its data lies in its record.
So code that gathers only what is missing does gather it.

The user's code may also write to a shard, as an average of two models does. A write through `ds_tensor.data` leaves
no trace but the values. So before kept weights are used again, each rank compares its slice of them with its shards,
and if any rank finds a difference, all drop them. That takes one small all-reduce, for which the host waits.

There is one exception. A model that does not fit the limits keeps only its forward's last weights for backward, and
a wait at that turn would leave the network idle in every step. So backward reads those as the forward read them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm import bits, nvme, shards
from zero3_ckpt._weights import AVAILABLE, NOT_AVAILABLE, Weight, in_batches, missing


@_torch.housekeeping
def hide(weights: Iterable[Weight]) -> None:
    for weight in weights:
        parameter = weight.parameter
        weight.cached = parameter.data
        parameter.data = parameter.new_empty(0)
        parameter.ds_status = NOT_AVAILABLE


@_torch.housekeeping
def reveal(weights: list[Weight]) -> list[Weight]:
    """Returns those that got their data back, which the user's code has not gathered meanwhile."""
    revealed = missing(weights)
    for weight in revealed:
        weight.parameter.data = weight.cached
        weight.parameter.ds_status = AVAILABLE
        weight.may_be_stale = True
    for weight in weights:
        weight.cached = None
    return revealed


@_torch.housekeeping
def is_stale(weights: Iterable[Weight], batch_size: int) -> bool:
    """Whether a shard on this rank differs from its gathered weight. It compares `batch_size` elements at a time."""
    differences = [_differs_from_shards(batch) for batch in _batches(filter(_is_writable, weights), batch_size)]
    return bool(differences) and bool(torch.stack(differences).any())


def _is_writable(weight: Weight) -> bool:
    """The user's code has no shard to write to if it is quantized, or on NVMe."""
    return weight.own_size > 0 and not shards.is_quantized(weight) and not nvme.is_on_nvme(weight.parameter)


def _batches(weights: Iterable[Weight], batch_size: int) -> Iterator[list[Weight]]:
    by_kind = defaultdict(list)
    for weight in weights:
        shard = weight.parameter.ds_tensor
        by_kind[shard.device, shard.dtype, shards.dtype_in_transit(weight)].append(weight)
    for alike in by_kind.values():
        yield from in_batches(alike, batch_size)


def _differs_from_shards(batch: list[Weight]) -> Tensor:
    gathered = _joined([shards.own_slice(weight) for weight in batch])
    stored = _joined([shards.own_shard(weight) for weight in batch]).to(gathered.device)
    dtype = shards.dtype_in_transit(batch[0])
    return bits.differ(gathered.to(dtype), stored.to(dtype))


def _joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)
