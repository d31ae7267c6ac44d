"""Reads and changes the reduced gradients that wait in DeepSpeed's optimizer for the next step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from zero3_ckpt._compat import engines, releases
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam


class GradientShards:
    """This rank's part of one engine's gradients, wherever DeepSpeed keeps it. It shows them without the loss scale."""

    def __init__(self, optimizer: engines.Optimizer) -> None:
        self._optimizer = optimizer
        self._scaler = getattr(optimizer, "torch_autocast_gradscaler", None)
        self.is_scaled = optimizer.dtype == torch.float16 or self._scaler is not None

    def loss_scale(self) -> float:
        return float(self._optimizer.loss_scale * (self._scaler.get_scale() if self._scaler else 1))

    def dtype(self, weight: ShardedParam) -> torch.dtype:
        """Without their scale, small gradients would be zero in float16."""
        return torch.float32 if self.is_scaled else engines.gradient_shard(self._optimizer, weight.parameter).dtype

    def read(self, weight: ShardedParam, on_host: bool = False) -> Tensor:
        shard = self._newest(weight)
        shard = (shard.cpu() if on_host else shard).to(self.dtype(weight))
        return shard if (scale := self.loss_scale()) == 1 else shard / scale

    def norms(self, weights: Sequence[ShardedParam], order: float, on_host: bool) -> Tensor:
        """The norm of each shard. One that is all padding gets the value that leaves the other ranks' norm as it is."""
        device = "cpu" if on_host else engines.device()
        norms = torch.full((len(weights),), math.inf if order < 0 else 0.0, dtype=torch.float64, device=device)
        by_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for place, weight in enumerate(weights):
            if weight.own_size and on_host:
                norms[place] = torch.linalg.vector_norm(self._newest(weight).cpu(), order, dtype=torch.float64)
            elif weight.own_size:
                shard = self._newest(weight)
                by_device[shard.device][place] = shard
        for shards in by_device.values():
            found = torch._foreach_norm(list(shards.values()), order, dtype=torch.float32)
            norms[list(shards)] = torch.stack(found).to(norms)
        return norms / self.loss_scale()

    def are_finite(self) -> bool:
        """It reads the buffers in which DeepSpeed's step looks for an overflow. The host waits for the answer."""
        buffers = engines.gradient_buffers(self._optimizer)
        return all(
            readback.to_python(torch.stack(buffer.aminmax()).isfinite().all()) for buffer in buffers if len(buffer)
        )

    def write(self, new_values: Iterable[tuple[ShardedParam, Tensor]], keeps_overflow: bool) -> None:
        """With `keeps_overflow`, the loss scaler still skips the step, as it does after `GradScaler.unscale_`."""
        scale = self.loss_scale()
        for weight, values in new_values:
            shard = self._newest(weight)
            values = readback.to_device(values if scale == 1 else values.float() * scale, shard.device)
            if keeps_overflow and self.is_scaled:
                values = torch.where(shard.isfinite(), values, shard)
            shard.copy_(values)
            if self._has_host_copy(weight):
                self._shard(weight, for_the_step=False).copy_(shard)
                self._refresh_host_copy(weight)

    def _newest(self, weight: ShardedParam) -> Tensor:
        return self._shard(weight, for_the_step=self._has_host_copy(weight))

    def _shard(self, weight: ShardedParam, for_the_step: bool) -> Tensor:
        return engines.gradient_shard(self._optimizer, weight.parameter, for_the_step)[: weight.own_size]

    def _has_host_copy(self, weight: ShardedParam) -> bool:
        """An offloaded optimizer gets a float32 copy of each shard, and its norm, in the step's last backward."""
        optimizer = self._optimizer
        if not optimizer.offload_optimizer or not releases.is_at_boundary(optimizer):
            return False
        return optimizer.get_param_id(weight.parameter) in optimizer.norm_for_param_grads

    def _refresh_host_copy(self, weight: ShardedParam) -> None:
        """The config's `gradient_clipping` goes by the stored norm."""
        optimizer = self._optimizer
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
