"""Finishes DeepSpeed's all-gather of several parameters with one copy, where its own handle makes one for each."""

from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import AllGatherCoalescedHandle, ZeroParamStatus

from zero3_ckpt import _torch

_FIELDS = {"allgather_handle", "params", "partitions", "world_size", "use_secondary_tensor", "complete", "quantization"}


def finish(handle: Any) -> None:
    """Call it under the stream that the gather was started on."""
    for part in getattr(handle, "handles", [handle]):
        if _is_plain(part):
            _copy_out(part)
        else:
            part.wait()


def _is_plain(handle: Any) -> bool:
    """Quantized weights, hpZ, autocast's communication types and any handle that has changed are left to DeepSpeed."""
    if type(handle) is not AllGatherCoalescedHandle or vars(handle).keys() != _FIELDS:
        return False
    if handle.complete or handle.quantization or handle.use_secondary_tensor:
        return False
    dtype = handle.partitions[0].dtype
    return all([p.dtype == dtype == p.ds_tensor.dtype for p in handle.params])


def _copy_out(handle: Any) -> None:
    handle.allgather_handle.wait()
    # The buffer has a row for each rank, which holds that rank's shard of every parameter.
    rows = _torch.base_of(handle.partitions[0]).view(handle.world_size, -1)
    sizes = [parameter.ds_tensor.ds_numel for parameter in handle.params]
    padded = [rows.new_empty((handle.world_size, size)) for size in sizes]
    torch.split_with_sizes_copy(rows, sizes, dim=1, out=padded)
    for parameter, data in zip(handle.params, padded, strict=True):
        parameter.data = data.view(-1)[: parameter.ds_numel].view(parameter.ds_shape)
        parameter.ds_status = ZeroParamStatus.AVAILABLE
    handle.complete = True
