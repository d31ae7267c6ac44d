"""Copies and compares tensors by their bits.

Packed 4-bit weights are stored as floats, and many of their words spell NaN. A float kernel may turn all of those
into one pattern, as CUDA's `_foreach_copy_` does, and a float comparison finds each unequal to itself.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# This is a prime, so that the rows of a weight do not line up with those of its checksum's table.
_TABLE_WIDTH = 1021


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
    in_rows = len(words) - len(words) % _TABLE_WIDTH
    if not in_rows:
        return words.clone()
    table = words[:in_rows].view(-1, _TABLE_WIDTH)
    return torch.cat([table.sum(0), table.sum(1), words[in_rows:]])


def _as_words(vectors: Sequence[Tensor]) -> Tensor:
    """Joins the vectors, and pads them with zeros to a multiple of eight bytes."""
    pieces = [vector.view(torch.uint8) for vector in vectors]
    size = sum([piece.shape[0] for piece in pieces])
    if len(pieces) == 1 and size % 8 == 0 and pieces[0].storage_offset() % 8 == 0:
        return pieces[0].view(torch.int64)
    words = pieces[0].new_zeros((size + 7) // 8, dtype=torch.int64)
    torch.cat(pieces, out=words.view(torch.uint8)[:size])
    return words
