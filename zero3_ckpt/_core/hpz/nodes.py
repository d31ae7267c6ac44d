"""Which models the patch sends in two levels, and the process groups of those levels."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from deepspeed.utils import groups

from zero3_ckpt._core.param import ShardedParam


@dataclass(frozen=True)
class Nodes:
    """How all ranks are divided into nodes of consecutive ranks. The gatherer and the reducer send through it."""

    count: int
    size: int  # The ranks in each node.
    index: int  # The node that this rank is in.
    position: int  # This rank's place in its node.
    inside: Any  # The process group of this rank's node.
    across: Any  # That of its peers.


def can_take_over(weights: Sequence[ShardedParam], quantizes: bool) -> bool:
    """Whether the patch moves all of these shards itself, between all ranks. If not, DeepSpeed's own hpZ stays."""
    ranks = dist.get_world_size()
    return not quantizes and all(
        weight.ranks == ranks and weight.is_exact() and weight.parameter.nvme_swapper is None for weight in weights
    )


def nodes_for(weights: Sequence[ShardedParam], quantizes: bool = False) -> Nodes | None:
    """This is None if the weights are sent in one level, as they also are when hpZ puts all ranks into one node.

    The first call that finds several nodes makes process groups, and so needs every rank.
    """
    has_nodes = any(weight.parameter.ds_secondary_tensor_num_of_groups > 1 for weight in weights)
    if not has_nodes or not can_take_over(weights, quantizes):
        return None
    return _nodes_around(groups._get_zero_param_intra_parallel_group())


@functools.cache
def _nodes_around(inside: Any) -> Nodes:
    ranks = dist.get_world_size()
    size = dist.get_world_size(inside)
    across, _ = dist.new_subgroups_by_enumeration([list(range(first, ranks, size)) for first in range(size)])
    index, position = divmod(dist.get_rank(), size)
    return Nodes(ranks // size, size, index, position, inside, across)
