"""Copies and compares tensors by their bits.

Packed 4-bit weights are stored as floats, and many of their words spell NaN. A float kernel may turn all of those
into one pattern, as CUDA's `_foreach_copy_` does, and a float comparison finds each unequal to itself. Joining,
splitting and a plain `copy_` within one dtype only move bytes, so weights are copied with those.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._core import readback

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# This is a prime, so that the rows of a weight do not line up with those of its checksum's table.
_TABLE_WIDTH = 251
ROW_BYTES = 8 * _TABLE_WIDTH
_LONG_VECTOR_BYTES = 2**20  # A shorter vector is compared in the time that a kernel takes to launch, either way.


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[min(tensor.itemsize, 8)])


def join(vectors: Sequence[Tensor], out: Tensor) -> None:
    """Copies vectors of one dtype end to end. Those on the host are uploaded without a wait."""
    if len({vector.device for vector in vectors}) == 1 and get_accelerator().on_accelerator(vectors[0]):
        torch.cat(list(vectors), out=out)
        return
    for part, vector in zip(out.split_with_sizes([len(vector) for vector in vectors]), vectors, strict=True):
        part.copy_(vector, non_blocking=True)


def all_gather(vector: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Returns each rank's vector as a row, on the device."""
    sent = vector.to(get_accelerator().current_device_name()).contiguous().view(torch.uint8)
    rows = sent.new_empty(group.size(), len(sent))
    comm.allgather_fn(rows.view(-1), sent, group=group)
    return rows.view(vector.dtype)


def copy_from_first_rank(tensor: Tensor, group: dist.ProcessGroup) -> None:
    dist.broadcast(tensor.view(-1).view(torch.uint8), dist.get_global_rank(group, 0), group)


def copy_if(condition: Tensor, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each vector to its target, which has its dtype and device, if a condition on that device holds.

    That takes four kernels for each dtype, and the host does not wait.
    """
    by_dtype = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        by_dtype[source.dtype].append((target, source))
    for pairs in by_dtype.values():
        alike_targets, alike_sources = zip(*pairs, strict=True)
        if len(pairs) == 1:
            _overwrite_if(condition, alike_targets[0], alike_sources[0])
        else:
            joined = torch.cat(alike_targets)
            _overwrite_if(condition, joined, torch.cat(alike_sources))
            torch.split_with_sizes_copy(joined, [source.shape[0] for source in alike_sources], out=alike_targets)


def _overwrite_if(condition: Tensor, target: Tensor, source: Tensor) -> None:
    words = as_integers(target)
    torch.where(condition, as_integers(source), words, out=words)


def differ(first: Tensor, second: Tensor) -> Tensor:
    """Whether any bit of two vectors differs. The answer stays on the device, so the host does not wait for it."""
    if first.nbytes >= _LONG_VECTOR_BYTES and _is_whole_words(first) and _is_whole_words(second):
        # The comparison then makes one flag for every eight bytes, in place of one for every element.
        return (first.view(torch.int64) != second.view(torch.int64)).any()
    return (as_integers(first) != as_integers(second)).any()


def _is_whole_words(vector: Tensor) -> bool:
    return vector.nbytes % 8 == 0 and vector.storage_offset() == 0 and vector.stride() == (1,)


def snapshot(vectors: Sequence[Tensor]) -> Tensor:
    """Something that differs after any change to the vectors. It is their copy, or a checksum if there is only one.

    A copy of a block's slices is the quickest for the host to issue. A single weight can be far larger than a block.
    """
    if len(vectors) == 1:
        return checksum(vectors[0])
    if len({vector.dtype for vector in vectors}) > 1:
        return torch.cat([vector.view(torch.uint8) for vector in vectors])
    return torch.cat(list(vectors))


def checksum(vector: Tensor) -> Tensor:
    """A short vector that changes when the given one's values do, or their order.

    Its bytes are laid out as a table of 64-bit words. The result has the sum of each row and of each column, and the
    bytes that fill no row. A word that moves leaves its row or its column.
    """
    data = vector.view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    in_rows = len(data) - len(data) % ROW_BYTES
    table = data[:in_rows].view(torch.int64).view(-1, _TABLE_WIDTH)
    return torch.cat([table.sum(0), table.sum(1), data[in_rows:].long()])


def changed_rows(old: Tensor, new: Tensor, nbytes: int) -> set[int]:
    """From two checksums of `nbytes` that differ: the rows of `ROW_BYTES` that may have changed."""
    _, rows, rest = (old != new).split([_TABLE_WIDTH, nbytes // ROW_BYTES, nbytes % ROW_BYTES])
    changed = torch.cat([rows, rest.any()[None]])
    # Words that move within a row show only in the columns.
    return set(readback.to_python(changed.nonzero().view(-1)) or range(len(changed)))


def hash_of(vector: Tensor) -> int:
    """The checksum as one number, which is the same in every process. The host waits for it."""
    return hash(tuple(readback.to_python(checksum(vector))))
