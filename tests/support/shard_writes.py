"""Ways in which a loop writes to a shard between calls."""

import functools

import torch
import torch.distributed as dist
from torch import nn

from tests.support.jobs import WIDTH, own_part, stack

DEPTH, MATRIX = 8, WIDTH * WIDTH


def matrices():
    return stack(DEPTH, functools.partial(nn.Linear, bias=False))


@torch.no_grad()
def evaluate(job, engine):
    """It makes enough calls to count as generation."""
    return [engine(job.batch(step)) for step in range(4)]


def through_the_shard(job, parameter):
    getattr(parameter, "ds_tensor", parameter.data).mul_(1.2)


def through_the_shards_data(job, parameter):
    getattr(parameter, "ds_tensor", parameter).data.mul_(1.2)


def on_the_last_rank_alone(job, parameter):
    last = dist.get_world_size() - 1
    if job.is_plain or dist.get_rank() == last:
        own_part(parameter, last).mul_(1.2)


def gathering_only_what_is_missing(job, parameter):
    is_missing = not job.is_plain and parameter.ds_status.name == "NOT_AVAILABLE"
    with job.gathered([parameter] if is_missing else [], modifier_rank=0):
        parameter.data.mul_(1.2)
