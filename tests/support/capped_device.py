"""Gives a rank's device a fixed capacity, which it reports through DeepSpeed's accelerator and does not exceed."""

import contextlib
import gc
import math
import weakref
from unittest import mock

import torch
from deepspeed.accelerator import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from zero3_ckpt._core.gathers.device_memory import DeviceMemory


class CappedDevice(TorchDispatchMode):
    """Counts the storages that operators make."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.in_use, self.peak, self.storages = capacity, 0, 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and not tensor.is_meta:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if storage._cdata not in self.storages:
            self.storages.add(storage._cdata)
            weakref.finalize(storage, self.free, storage._cdata, storage.nbytes())
            self.in_use += storage.nbytes()
            if self.in_use > self.capacity:
                raise torch.OutOfMemoryError(f"{self.in_use} bytes exceed the device's {self.capacity}")
            self.peak = max(self.peak, self.in_use)

    def free(self, key, size):
        self.storages.remove(key)
        self.in_use -= size


@contextlib.contextmanager
def capped_device(capacity=math.inf):
    gc.collect()
    device = CappedDevice(capacity)
    figures = {
        "memory_allocated": lambda *_: device.in_use,
        "memory_reserved": lambda *_: device.in_use,
        "max_memory_allocated": lambda *_: device.peak,
        "total_memory": lambda *_: min(device.capacity, 2**40),
        "available_memory": lambda *_: min(device.capacity, 2**40) - device.in_use,
    }
    free_and_total = mock.patch.object(
        torch.cuda, "mem_get_info", lambda: (figures["available_memory"](), figures["total_memory"]())
    )
    # An engine of an earlier test may still be alive, with its measurements of the real device.
    no_measurements = mock.patch.object(DeviceMemory, "_current", None)
    with mock.patch.multiple(get_accelerator(), **figures), free_and_total, no_measurements, device:
        yield device
