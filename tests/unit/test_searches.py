"""The search for tensors."""

import sys

import torch
from torch import nn

from zero3_ckpt._core.calls.tensors import find_side_results


def test_a_large_attribute_is_not_searched_through():
    module, result, calls = nn.Module(), torch.ones(1), []
    module.table, module.history = [[0.0] * 2000 for _ in range(2000)], [0.0] * 5000 + [result]
    sys.setprofile(lambda _, event, __: calls.append(event))
    try:
        found = find_side_results(module, ())
    finally:
        sys.setprofile(None)
    assert [id(tensor) for tensor in found] == [id(result)] and len(calls) < 2000
