"""Brings values from the device to the host.

A blocking copy that is queued behind an NCCL kernel can hold up the CUDA calls of every other thread, as in
https://github.com/NVIDIA/nccl/issues/803. That kernel may be waiting for a rank that reads a weight alone, and that
rank for this one's serving thread. Waiting for the stream holds up no other thread, so that comes first.
"""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._compat.torch_internals import outside_modes


def to_python(tensor: Tensor) -> Any:
    """A number, or nested lists of them."""
    _wait_for(tensor)
    return tensor.tolist()


def equal(first: Tensor, second: Tensor) -> bool:
    _wait_for(first)
    return torch.equal(first, second)


def to_host(tensor: Tensor, copy: bool = False) -> Tensor:
    _wait_for(tensor)
    return tensor.to("cpu", copy=copy)


@outside_modes
def start_copy_to_host(tensor: Tensor) -> Tensor:
    """The copy may be read once a later event on the current stream has passed."""
    return tensor.to("cpu", non_blocking=True)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """For a device that may be the host."""
    return to_host(tensor) if device.type == "cpu" else tensor.to(device)


def _wait_for(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        get_accelerator().current_stream(tensor.device).synchronize()
