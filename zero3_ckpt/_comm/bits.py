"""Copies and compares tensors by their bits.

Packed 4-bit weights are stored as floats, and many of their words spell NaN. A float kernel may turn all of those
into one pattern, as CUDA's `_foreach_copy_` does, and a float comparison finds each unequal to itself.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# This is a prime, so that the rows of a weight do not line up with those of its checksum's table.
_TABLE_WIDTH = 251


def as_integers(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[min(tensor.itemsize, 8)])


def copy(targets: Sequence[Tensor], sources: Sequence[Tensor], non_blocking: bool = False) -> None:
    """Copies each source to the target in the same place, which has its dtype."""
    torch._foreach_copy_(list(map(as_integers, targets)), list(map(as_integers, sources)), non_blocking=non_blocking)


def differ(first: Tensor, second: Tensor) -> Tensor:
    """Whether any bit differs. The answer stays on the device, so the host does not wait for it."""
    return (as_integers(first) != as_integers(second)).any()


def checksum(vectors: Sequence[Tensor]) -> Tensor:
    """A short vector that changes when the vectors' values do, or their order.

    Their bytes are laid out as a table of 64-bit words. The result has the sum of each row and of each column, and
    the words that fill no row. A word that moves leaves its row or its column.
    """
    words = _as_words(vectors)
    rest = len(words) % _TABLE_WIDTH
    table = words[: len(words) - rest].view(-1, _TABLE_WIDTH)
    sums = [table.sum(0), table.sum(1)]
    return torch.cat([*sums, words[-rest:]] if rest else sums)


def _as_words(vectors: Sequence[Tensor]) -> Tensor:
    """A single vector is read where it lies, if it can be. Others are joined, and padded with zeros to whole rows."""
    if len({vector.dtype for vector in vectors}) > 1:
        vectors = [vector.view(torch.uint8) for vector in vectors]
    first = vectors[0]
    size = sum([vector.shape[0] for vector in vectors])
    if len(vectors) == 1 and first.nbytes % 8 == 0 and first.storage_offset() * first.itemsize % 8 == 0:
        return first.view(torch.int64)
    rows = math.ceil(size * first.itemsize / (8 * _TABLE_WIDTH))
    words = first.new_zeros(rows * _TABLE_WIDTH, dtype=torch.int64)
    torch.cat(list(vectors), out=words.view(first.dtype)[:size])
    return words
