"""A second device type, `dev`, in pure Python, for machines that have no GPU.

Its tensors are plain `torch.Tensor`s whose storage lies in host memory. As with CUDA, an operator that mixes them with
host tensors raises, autograd has a thread for them, and collectives refuse host tensors. Known traits of CUDA and
NCCL are copied too. Work is never asynchronous, so this finds mix-ups and not races. An exception inside a backward
on this device aborts the process, with or without DeepSpeed.
"""

import torch
from torch.utils import backend_registration

from tests.support.second_device import accelerator, collectives, kernels, streams, tensors

IS_AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
UNAVAILABLE = "this torch cannot define a device in Python"


def install():
    """Makes it DeepSpeed's device for good. Call this before the first backward, and then start gloo as usual."""
    import deepspeed

    backend_registration._setup_privateuseone_for_python_backend(tensors.NAME, backend_module=streams.backend_module())
    kernels.register_kernels()
    torch.UntypedStorage.clone = tensors.clone_storage
    collectives.wrap_collectives()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Plain gloo needs no compiler.
    deepspeed.accelerator.set_accelerator(accelerator.make_accelerator())
