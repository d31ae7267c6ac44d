"""Tensors of the second device, which are views of host memory."""

import contextlib

import torch

NAME = "dev"
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_empty = torch.empty  # zero.Init replaces torch.empty while it is active.


def device():
    return torch.device(NAME, 0)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


@contextlib.contextmanager
def unobserved():
    """Hides the host's work from torch's modes and from version counters, which do not see inside a real kernel."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def to_host(tensor):
    """A host tensor over the same memory."""
    memory = getattr(tensor.untyped_storage(), "memory", None) or torch.UntypedStorage(0)
    alias = _empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def point(tensor, host):
    """Makes a device tensor a view of the host tensor's memory, which its storage then keeps alive."""
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device(), memory.nbytes())
    storage.memory = memory
    layout = (host.storage_offset(), host.shape, host.stride())
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *layout)


def to_device(host):
    return point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def clone_storage(storage, clone=torch.UntypedStorage.clone):
    """`copy.deepcopy` comes here. The device has no allocator for torch to ask."""
    if storage.device.type != NAME:
        return clone(storage)
    memory = getattr(storage, "memory", None) or torch.UntypedStorage(0)
    with unobserved():
        return to_device(_empty(0, dtype=torch.uint8, device="cpu").set_(clone(memory))).untyped_storage()
