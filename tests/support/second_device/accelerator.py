"""What DeepSpeed knows of the second device."""

import contextlib

import torch

from tests.support.second_device.tensors import NAME, device, is_on_device


def make_accelerator():
    from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

    backend = getattr(torch, NAME)

    def tensor_type(dtype):
        return property(lambda _: lambda values: torch.tensor(values, dtype=dtype, device=device()))

    class Accelerator(CPU_Accelerator):
        Stream, Event = backend.Stream, backend.Event
        stream, current_stream = staticmethod(backend.stream), staticmethod(backend.current_stream)
        default_stream, on_accelerator = staticmethod(backend.default_stream), staticmethod(is_on_device)
        synchronize = staticmethod(backend.synchronize)
        FloatTensor, ByteTensor, LongTensor = map(tensor_type, (torch.float32, torch.uint8, torch.int64))

        def is_synchronized_device(self):
            return False

        def is_fp16_supported(self):
            return True

        def device_name(self, index=None):
            return NAME if index is None else f"{NAME}:0"

        def current_device_name(self):
            return f"{NAME}:0"

        def current_device(self):
            return device()

        def device(self, index=None):
            return contextlib.nullcontext()

        def device_count(self):
            return 1

        def is_pinned(self, tensor):
            return False

    return Accelerator()
