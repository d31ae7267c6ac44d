"""Cutting a parameter anew gives the shards that cutting the whole parameter would."""

import itertools

import torch

from zero3_ckpt._checkpoints.layout import overlaps


def cut(values, ranks):
    return torch.nn.functional.pad(values, (0, -len(values) % ranks)).view(ranks, -(-len(values) // ranks))


def test_overlaps_make_up_each_new_shard():
    for numel, saved_ranks, ranks in itertools.product([0, 1, 2, 7, 64, 100], [1, 2, 3, 8, 64], [1, 3, 5, 48]):
        values = torch.arange(1, numel + 1)
        saved = cut(values, saved_ranks)
        for rank, expected in enumerate(cut(values, ranks)):
            shard = torch.zeros_like(expected)
            for saved_rank, saved_start, start, length in overlaps(numel, saved_ranks, rank, ranks):
                shard[start : start + length] = saved[saved_rank, saved_start : saved_start + length]
            assert shard.equal(expected)
