"""A model through which each rank takes a path of its own."""

import torch.distributed as dist
from torch import nn
from torch.distributed.nn import functional

from tests.support.jobs import stack, weights


class Paths(nn.Module):
    """A path lists blocks by index, and functions to apply between them."""

    def __init__(self):
        super().__init__()
        self.blocks = stack(5)

    def forward(self, x, *path):
        for item in path:
            x = x + self.blocks[item](x) if isinstance(item, int) else item(x)
        return x


def own_path(step):
    return [[0, 1, 2, 3], [4], [2, 0]][(step + dist.get_rank()) % 3]


def mean_over_ranks(x):
    return x + functional.all_reduce(x) / dist.get_world_size()


def trained(job, loss):
    engine = job.engine(Paths())
    job.train(engine, 3, lambda step: loss(engine, step))
    return weights(engine)


def contrastive_loss(job):
    def loss(engine, step):
        queries, passages = (mean_over_ranks(engine(job.batch(step + i), *own_path(step + i))) for i in (0, 1))
        return (queries * passages).mean()

    return trained(job, loss)
