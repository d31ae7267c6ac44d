"""Gives a CPU-only torch a real autograd device thread, as a GPU has.

Importing this registers a backend for the rest of the process, so use it only on ranks that are thrown away.
"""

import threading
import time

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("fake")
backward_threads = set()


class _OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="fake:0")
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return cls(operator(*(arg.inner if isinstance(arg, cls) else arg for arg in args), **(kwargs or {})))


class _Upload(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return _OnDevice(x.detach())

    @staticmethod
    def backward(ctx, gradient):
        backward_threads.add(threading.get_ident())
        time.sleep(ctx.seconds)
        return gradient.inner, None


class _Download(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.inner.clone()

    @staticmethod
    def backward(ctx, gradient):
        return _OnDevice(gradient)


def through_the_device(x, seconds=0.0):
    """Returns x. Its backward takes that long, and by default runs on the device's thread while the CPU's goes on."""
    return _Download.apply(_Upload.apply(x, seconds))


def uses_the_device_thread():
    """Whether a backward through some other model does so now."""
    backward_threads.clear()
    through_the_device(torch.ones(1, requires_grad=True)).sum().backward()
    return backward_threads != {threading.get_ident()}
