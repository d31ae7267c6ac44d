"""Reaches what a job keeps on NVMe. A checkpoint has copies of the swap files of its masters and optimizer states."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._checkpoints import files
from zero3_ckpt._compat import engines


def map_swapped_tensors(states: dict[str, Any], folder: Path, flat_sizes: list[int]) -> None:
    """Replaces the empty tensors in a ZeRO optimizer's state dict, which stand for those that were swapped out."""
    masters = states["fp32_flat_groups"]
    for index, size in enumerate(flat_sizes):
        if masters[index].numel() == size:
            continue
        identifier = masters[index].ds_id
        masters[index] = _map(folder / f"{identifier}.tensor.swp", size)
        state = states["optimizer_state_dict"]["state"].get(index, {})
        for key, value in state.items():
            if is_swapped_out(value):
                state[key] = _map(folder / f"{key}-{identifier}.tensor.swp", size)


def load_state_dict(optimizer: engines.Optimizer, state_dict: dict[str, Any]) -> None:
    """Does the job of the ZeRO optimizer's method, which cannot reach NVMe. It copies one sub-group at a time."""
    for key in ("loss_scaler", "dynamic_loss_scale", "overflow"):
        setattr(optimizer, key, state_dict[key])
    optimizer._set_fp32_optimizer_param_groups()
    optimizer.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
    optimizer._clear_fp32_optimizer_param_groups()
    # The swapper would overwrite any state that it sees with its old files, so each stays hidden until its turn.
    states = [optimizer.optimizer.state.pop(master, {}) for master in optimizer.fp32_partitioned_groups_flat]
    if optimizer.swap_optimizer:
        optimizer.optimizer_swapper.purge_state()
    for sub_group, state in enumerate(states):
        with changing_master(optimizer, sub_group) as master:
            master.data.copy_(state_dict["fp32_flat_groups"][sub_group].detach())
            if state:
                optimizer.optimizer.state[master] = copy.deepcopy(state)  # It may be mapped from the checkpoint.


@contextmanager
def changing_master(optimizer: engines.Optimizer, sub_group: int) -> Iterator[Tensor]:
    """As in a step, the master is in memory for the body, and is then copied to the weights."""
    is_on_nvme = optimizer._swappable_optimizer_subgroup(sub_group)
    if is_on_nvme:
        optimizer._optimizer_states_and_gradient_swap_in(sub_group, set())
    yield optimizer.fp32_partitioned_groups_flat[sub_group]
    optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)
    if is_on_nvme:
        optimizer._optimizer_states_and_gradient_swap_out(sub_group, set())


def has_plain_file(parameter: Any) -> bool:
    """Whether its shard is on NVMe, and not quantized."""
    shard = getattr(parameter, "ds_tensor", None)
    return shard is not None and shard.final_location == "nvme" and not hasattr(shard, "ds_quant_scale")


def shard_of(parameter: Any) -> Tensor:
    """The values of a released parameter that is in no optimizer. A write to the result changes the parameter."""
    shard = parameter.ds_tensor
    if shard.final_location != "nvme":
        return shard.data
    swapper = parameter.nvme_swapper
    swapper.synchronize_writes()
    swapper.synchronize_reads()
    swapper.remove_partition_and_release_buffers([parameter])  # Its file is then the only copy.
    return torch.from_file(swapper.get_path(parameter), shared=True, size=shard.ds_numel, dtype=swapper.dtype)


def is_swapped_out(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 0


def _map(path: Path, size: int) -> Tensor:
    if not path.is_file():
        raise files.missing_file(path)
    if path.stat().st_size < size * torch.float32.itemsize:
        raise files.damaged_file(path, f"it should hold {size:,} float32 values")
    return torch.from_file(str(path), shared=False, size=size, dtype=torch.float32)
