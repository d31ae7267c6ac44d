"""Projects a weight, a gradient or a shard of either on fixed pseudo-random vectors, a chunk at a time.

A tensor's elements are laid out as a table that is about square. An element's factor is the product of one for its row
and one for its column, so it depends on the element's position, and only the two short lists have to be stored.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._core.param import ShardedParam

SKETCH_SIZE = 8  # A gradient is projected on this many vectors, since a fault may be orthogonal to any single one.
_FEWEST_IN_A_CHUNK = 256  # Smaller chunks would save no memory worth having, and each costs several kernels.
_MOST_IN_A_CHUNK = 2**24
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Projector:
    """Holds the factors for one model, which are the same on every rank."""

    def __init__(self, weights: Sequence[ShardedParam], scratch_size: int) -> None:
        self.device = torch.device(get_accelerator().current_device_name())
        # A chunk takes eight bytes for each element, so this is at most half of a 16-bit block.
        self._chunk_size = min(max(scratch_size // 8, _FEWEST_IN_A_CHUNK), _MOST_IN_A_CHUNK)
        longest = max([_table_width(weight) for weight in weights], default=1)
        random = torch.randint(2**62, (2, longest), generator=torch.Generator().manual_seed(0), device="cpu")
        self._odd_factors = (2 * random + 1).to(self.device)
        self._signs_on_host = (1 - 2 * (random % 2)).float()
        self._signs = self._signs_on_host.to(self.device)

    def checksum(self, weight: ShardedParam, vector: Tensor, start: int, dtype: torch.dtype) -> Tensor:
        """The exact projection of the bits that `vector` has in `dtype`. It holds the weight's elements from `start`.

        The sum wraps around at 64 bits. Every factor is odd, so any change to a single element changes it.
        """
        width = _table_width(weight)
        row_factors, column_factors = self._odd_factors
        columns = column_factors.new_zeros(width)
        # A buffer for NVMe is refilled as soon as the gather has finished, so its upload has to be done by then.
        may_lag = weight.parameter.nvme_swapper is None
        for position, chunk in self._chunks(vector, start, width):
            chunk = _bits_of(chunk.to(self.device, non_blocking=may_lag).to(dtype))
            first_row, table = _as_table(chunk, position, width, torch.int64)
            columns += table.mul_(row_factors[first_row : first_row + len(table), None]).sum(0)
        return (columns * column_factors[:width]).sum()

    def sketch(self, weight: ShardedParam, vector: Tensor, start: int) -> Tensor:
        """The projections of `vector` on vectors of signs, and then its squared norm.

        Each element counts in one of the projections, so together they have about the vector's norm.
        """
        width = _table_width(weight)
        row_signs, column_signs = self._signs_on_host if vector.is_cpu else self._signs
        columns = column_signs.new_zeros(width)
        squared_norm = column_signs.new_zeros(1)
        for position, chunk in self._chunks(vector, start, width):
            first_row, table = _as_table(chunk, position, width, torch.float32)
            columns += table.mul_(row_signs[first_row : first_row + len(table), None]).sum(0)
            squared_norm += table.square_().sum()
        projections = (columns * column_signs[:width]).view(-1, SKETCH_SIZE).sum(0)
        return torch.cat([projections, squared_norm]).to(self.device, non_blocking=True)

    def _chunks(self, vector: Tensor, start: int, width: int) -> Iterator[tuple[int, Tensor]]:
        size = max(self._chunk_size, width)
        for offset in range(0, len(vector), size):
            yield start + offset, vector[offset : offset + size]


def _table_width(weight: ShardedParam) -> int:
    return SKETCH_SIZE * (math.isqrt(weight.size) // SKETCH_SIZE + 1)


def _as_table(chunk: Tensor, position: int, width: int, dtype: torch.dtype) -> tuple[int, Tensor]:
    """Copies the chunk into the rows that it touches, with zeros around it. Also returns the first row's number."""
    first_row, first_column = divmod(position, width)
    end = first_column + len(chunk)
    table = chunk.new_zeros((math.ceil(end / width), width), dtype=dtype)
    table.view(-1)[first_column:end].copy_(chunk)
    return first_row, table


def _bits_of(chunk: Tensor) -> Tensor:
    if chunk.itemsize > 8:
        return chunk.view(torch.int64).view(-1, 2).sum(1)  # This is complex128.
    return chunk.view(_INTEGERS[chunk.itemsize])
