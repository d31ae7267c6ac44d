"""Collectives over gloo that refuse what NCCL refuses: host tensors, and tensors that are not contiguous."""

import sys

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from tests.support.second_device import streams
from tests.support.second_device.tensors import is_on_device, to_host, unobserved

_COLLECTIVES = (
    "_allgather_base", "_reduce_scatter_base", "all_gather_single", "all_to_all_single", "allgather", "allreduce",
    "alltoall_base", "broadcast", "gather", "reduce", "reduce_scatter", "reduce_scatter_single", "scatter",
)  # fmt: skip


def _is_for_objects():
    """torch pickles objects into host tensors for gloo, where it would use device tensors for NCCL."""
    frame = sys._getframe()
    while frame is not None and "_object" not in frame.f_code.co_name:
        frame = frame.f_back
    return frame is not None


def _over_gloo(collective):
    def down(value):
        if not isinstance(value, torch.Tensor):
            return value
        if not is_on_device(value) and not _is_for_objects():
            raise RuntimeError("No backend type associated with device type cpu")
        if not value.is_contiguous():
            raise ValueError("Tensors must be contiguous")
        return to_host(value) if is_on_device(value) else value

    def run(group, *args, **kwargs):
        with unobserved():
            args = tree_map(down, args)
        streams.collective_launched()
        return collective(group, *args, **kwargs)

    run.__name__ = collective.__name__
    return run


def wrap_collectives():
    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _over_gloo(getattr(dist.ProcessGroup, name)))
