"""Computes the norms of sharded gradients. Ranks exchange one number for each parameter."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.utils import is_model_parallel_parameter
from torch import Tensor

from zero3_ckpt._compat import engines
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._optimizer.gradient_shards import GradientShards, by_device


def of_trained(shards: GradientShards, weights: list[ShardedParam], order: float) -> Tensor:
    """Returns each weight's gradient norm, in no particular order. Every rank has to call this."""
    shards.expect_all_ranks()
    by_groups: dict[tuple[Any, ...], list[ShardedParam]] = defaultdict(list)
    for weight in weights:
        by_groups[_groups_with_parts_of(weight, shards.optimizer)].append(weight)
    results = []
    for groups, members in by_groups.items():
        norms = torch.cat([_local_norms(alike, order) for alike in by_device(shards.read(members))])
        norms /= shards.loss_scale()
        for group in groups:
            parts = [torch.empty_like(norms) for _ in range(dist.get_world_size(group))]
            dist.all_gather(parts, norms, group)
            norms = torch.linalg.vector_norm(torch.stack(parts), order, dim=0)
        results.append(norms)
    return torch.cat(results)


def of_left_out(weight: ShardedParam, order: float, loss_scale: float) -> Tensor:
    """The norm of the average of a gradient that no optimizer reduces. Each rank has its own in `.grad`, or none."""
    parameter = weight.parameter
    total = torch.zeros(weight.size, dtype=torch.float32, device=engines.device())
    if parameter.grad is not None and parameter.grad.numel():
        total.copy_(parameter.grad.reshape(-1))
    dist.all_reduce(total, group=weight.group)
    return torch.linalg.vector_norm(total, order).double().reshape(1) / (weight.ranks * loss_scale)


def _local_norms(shards: list[Tensor], order: float) -> Tensor:
    # A shard that is all padding gets the value that leaves the other ranks' norm as it is.
    neutral = shards[0].new_full((1,), math.inf if order < 0 else 0.0)
    norms = torch._foreach_norm([shard if shard.numel() else neutral for shard in shards], order, dtype=torch.float32)
    return torch.stack(norms).to(engines.device(), torch.float64)


def _groups_with_parts_of(weight: ShardedParam, optimizer: engines.Optimizer) -> tuple[Any, ...]:
    """Besides ZeRO, tensor parallelism or expert parallelism may have split the parameter."""
    parameter = weight.parameter
    if getattr(parameter, "ds_zero_placement_family", None) == "autoep_expert":
        return weight.group, optimizer._autoep_expert_parallel_group([parameter])
    if optimizer.model_parallel_group is not None and is_model_parallel_parameter(parameter):
        return weight.group, optimizer.model_parallel_group
    return (weight.group,)
