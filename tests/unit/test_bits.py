"""The checksum by which edits are noticed."""

import pytest
import torch

from zero3_ckpt._core import bits

EDITS = {
    "rolled rows": lambda matrix: matrix.roll(1, 0),
    "rolled columns": lambda matrix: matrix.roll(4, 1),
    "transposed": lambda matrix: matrix.t(),
    "negated": lambda matrix: -matrix,
    "two rows swapped": lambda matrix: matrix[[1, 0, *range(2, len(matrix))]],
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [7, 256])
def test_it_notices_values_that_only_move(width, dtype, edit):
    matrix = torch.randn(width, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    before = bits.checksum(matrix.flatten())
    assert torch.equal(before, bits.checksum(torch.cat([matrix[0], matrix.flatten()])[width:]))
    edited = EDITS[edit](matrix).contiguous()
    assert not torch.equal(before, bits.checksum(edited.flatten()))
    assert bits.differ(bits.snapshot(matrix.unbind()), bits.snapshot(edited.unbind()))
