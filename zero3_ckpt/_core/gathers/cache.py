"""Tells whether weights that were kept from an earlier call of the model still equal their shards.

[Note: the cache]
Between calls, a weight that is kept looks released: it is empty and NOT_AVAILABLE, and its `ShardedParam` has the data.
So code that gathers only what is missing does gather it.

The user's code may also write to a shard, as an average of two models does. A write through `ds_tensor.data` leaves
no trace but the values. So before kept weights are used again, each rank compares its slice of them with its shards,
and if any rank finds a difference, all drop them. That takes one small all-reduce, for which the host waits.

There is one exception. If a model does not fit the limits, a wait at the turn to backward would leave the network idle
in every step. So its backward reads the kept weights as its forward read them, and the next forward compares them.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.param import ShardedParam, in_batches

# From this many elements on, copying a shard into a batch takes a GPU longer than launching kernels for it alone.
_LARGE_SHARD = 2**22


def is_stale(weights: Iterable[ShardedParam], batch_size: int) -> bool:
    """Whether a shard on this rank differs from its gathered weight. It compares `batch_size` elements at a time."""
    by_kind = defaultdict(list)
    batches = []
    for weight in weights:
        # The user's code has no shard to write to if it is quantized, or on NVMe.
        if not weight.own_size or (not weight.is_plain and (weight.is_quantized() or weight.is_on_nvme())):
            continue
        if weight.own_size >= _LARGE_SHARD:
            batches.append([weight])
        else:
            shard = weight.parameter.ds_tensor
            by_kind[shard.device, shard.dtype, weight.dtype_in_transit()].append(weight)
    batches += [batch for alike in by_kind.values() for batch in in_batches(alike, batch_size)]
    differences = [_differs_from_shards(batch) for batch in batches]
    return bool(differences) and readback.to_python(torch.stack(differences).any())


def _differs_from_shards(batch: list[ShardedParam]) -> Tensor:
    gathered = _joined([weight.own_slice() for weight in batch])
    stored = _joined([weight.own_shard() for weight in batch]).to(gathered.device)
    dtype = batch[0].dtype_in_transit()
    return bits.differ(gathered.to(dtype), stored.to(dtype))


def _joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)
