"""Tells whether weights that were kept from an earlier call of the model still equal this rank's shards."""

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
        if weight.ranks == 1 and weight.parameter.data_ptr() == weight.parameter.ds_tensor.data_ptr():
            continue  # A lone rank's weight is its shard.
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
