"""The searches for tensors and for a model's blocks."""

import sys

import torch
from torch import nn

from zero3_ckpt._lifetime.tensors import find_side_results
from zero3_ckpt._schedule.blocks import label_blocks
from zero3_ckpt._weights import Weight


def test_a_large_attribute_is_not_searched_through():
    module, result, calls = nn.Module(), torch.ones(1), []
    module.table, module.history = [[0.0] * 2000 for _ in range(2000)], [0.0] * 5000 + [result]
    sys.setprofile(lambda _, event, __: calls.append(event))
    try:
        found = find_side_results(module, ())
    finally:
        sys.setprofile(None)
    assert [id(tensor) for tensor in found] == [id(result)] and len(calls) < 2000


def test_the_main_stack_is_the_layers_and_not_the_towers_or_the_experts():
    def tower():
        return nn.ModuleList(nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(8))) for _ in range(6))

    def weights_in(module):
        return [Weight(parameter, "", 0, parameter.numel(), set()) for parameter in module.parameters()]

    assert [len(block) for block in label_blocks(nn.ModuleList([tower(), tower()]), weights_in)] == [8] * 6
