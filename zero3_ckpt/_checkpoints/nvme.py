"""Reaches what a job keeps on NVMe. A checkpoint has copies of the swap files of its masters and optimizer states."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._checkpoints import files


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
