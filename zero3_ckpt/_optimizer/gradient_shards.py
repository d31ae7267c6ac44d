"""Reads and changes the reduced gradients that wait in DeepSpeed's optimizer for the next step."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat import engines, releases
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.param import ShardedParam


class GradientShards:
    """This rank's part of one engine's gradients, wherever DeepSpeed keeps it. torch's clipping functions call it."""

    def __init__(self, engine: engines.Engine, reducer: Reducer, collectives: Collectives) -> None:
        self.optimizer = engine.optimizer
        self.trained = set(reducer.dtypes)
        self._reducer = reducer
        self._collectives = collectives
        self._streams = collectives.gatherer.streams

    def holds(self, weight: ShardedParam) -> bool:
        """Whether the weight has a gradient here. All ranks give the same answer."""
        # Before 0.20, DeepSpeed's Muon keeps the finished update in the gradient's place.
        is_update = releases.needs_whole_gradients(self.optimizer) and getattr(weight.parameter, "use_muon", False)
        return weight in self._reducer.reduced and not is_update

    def expect_all_ranks(self) -> None:
        """Uneven ranks need no check, since their negotiation notices a collective that only some of them make."""
        if self._collectives.ranks_call_alike:
            self._collectives.gatherer.rank_check.compare_before_norm()

    def loss_scale(self) -> float:
        """The factor by which the shards exceed the true gradients."""
        scaler = getattr(self.optimizer, "torch_autocast_gradscaler", None)
        return float(self.optimizer.loss_scale * (scaler.get_scale() if scaler else 1))

    def read(self, weights: list[ShardedParam]) -> list[Tensor]:
        """Returns the shards without their padding."""
        self._streams.finish_reductions()
        return [self._shard(weight, for_the_step=self._has_host_copy(weight)) for weight in weights]

    def change(self, weights: list[ShardedParam], change_in_place: Callable[[list[Tensor]], Any]) -> None:
        """The function gets the shards of one device at a time."""
        self._streams.finish_reductions()
        copied = [weight for weight in weights if self._has_host_copy(weight)]
        shards = [self._shard(weight, for_the_step=False) for weight in weights]
        if not self.optimizer.swap_optimizer:
            shards += [self._shard(weight, for_the_step=True) for weight in copied]
        for alike in by_device(shards):
            change_in_place(alike)
        for weight in copied:
            self._refresh_host_copy(weight)
        self._streams.synchronize()  # DeepSpeed looks for an overflow on a stream that does not wait for this one.

    def _shard(self, weight: ShardedParam, for_the_step: bool) -> Tensor:
        return engines.gradient_shard(self.optimizer, weight.parameter, for_the_step)[: weight.own_size]

    def _has_host_copy(self, weight: ShardedParam) -> bool:
        """An offloaded optimizer gets a float32 copy of each shard, and its norm, in the step's last backward."""
        optimizer = self.optimizer
        if not optimizer.offload_optimizer or not releases.is_at_boundary(optimizer):
            return False
        return optimizer.get_param_id(weight.parameter) in optimizer.norm_for_param_grads

    def _refresh_host_copy(self, weight: ShardedParam) -> None:
        """The config's `gradient_clipping` goes by the stored norm."""
        optimizer = self.optimizer
        key = optimizer.get_param_id(weight.parameter)
        shard = engines.gradient_shard(optimizer, weight.parameter, for_the_step=True)
        norm = torch.linalg.vector_norm(shard, dtype=torch.float64)
        optimizer.norm_for_param_grads[key] = norm.to(optimizer.norm_for_param_grads[key])
        if optimizer.swap_optimizer:
            sub_group, offset, size = optimizer.grad_position[key]
            master = optimizer.fp32_partitioned_groups_flat[sub_group]
            if optimizer._swappable_optimizer_subgroup(sub_group):
                optimizer.optimizer_swapper.swap_out_gradients(master, [offset], [shard.to(master.dtype)])
            else:
                master.grad[offset : offset + size].copy_(shard)


def by_device(shards: list[Tensor]) -> list[list[Tensor]]:
    """Partial offload keeps some shards on the host and others on the device, in the same way on every rank."""
    found = defaultdict(list)
    for shard in shards:
        found[shard.device].append(shard)
    return list(found.values())
