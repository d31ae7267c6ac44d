"""An accelerator for DeepSpeed whose operators and collectives report to the checker."""

import contextlib
import inspect
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.fake_gpu import streams
from tests.support.fake_gpu.checker import CHECKER
from tests.support.fake_gpu.streams import AUTOGRAD, HOST, NCCL, current_stream
from zero3_ckpt._core.streams import Streams

COLLECTIVES = [
    "all_reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single",
]  # fmt: skip


class FakeGpu(type(get_accelerator())):
    Stream, Event = streams.Stream, streams.Event

    def is_synchronized_device(self):
        return False

    def use_host_timers(self):
        return True

    def on_accelerator(self, tensor):
        return not CHECKER.allocation(tensor).on_host

    def stream(self, stream):
        return streams.on_stream(stream)

    def current_stream(self, device_index=None):
        return current_stream()

    def default_stream(self, device_index=None):
        return streams.COMPUTE

    def synchronize(self, device_index=None):
        CHECKER.order.sync_all_streams()


def _tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.numel()]


class Kernels(TorchDispatchMode):
    """Reports each operator's reads and writes."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        arguments, name = operator._schema.arguments, operator.overloadpacket.__name__
        assert operator.namespace != "c10d" or name == "barrier", f"{operator} is not modelled"
        given = {**dict(zip((argument.name for argument in arguments), args, strict=False)), **(kwargs or {})}
        reads, writes = [], []
        for argument in arguments:
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            (writes if is_written else reads).extend(_tensors_in(given.get(argument.name)))
        known = {tensor.untyped_storage()._cdata: CHECKER.allocation(tensor) for tensor in reads + writes}
        result = operator(*args, **(kwargs or {}))
        new = [tensor for tensor in _tensors_in(result) if tensor.untyped_storage()._cdata not in known]
        is_read_by_host = name in ("_local_scalar_dense", "equal")
        if AUTOGRAD.is_summing() or not (new or writes or is_read_by_host):
            return result
        if name.startswith("new_") or (name.endswith("_like") and given.get("device") is not None):
            reads = []
        on_host = [CHECKER.allocation(tensor).on_host for tensor in reads + writes if tensor.dim()]
        if name.endswith("_like"):
            reads = []  # Its argument gives the device, and no values.
        stream = HOST if on_host and all(on_host) else current_stream()
        if stream is HOST and not all(CHECKER.allocation(tensor).on_host for tensor in reads):
            current_stream().synchronize()  # The host can only have got a scalar of the device's by a blocking copy.
        for tensor in new:
            CHECKER.allocation(tensor, pool=stream).on_host = stream is HOST
        if "empty" not in name:
            CHECKER.launch(stream, reads, writes + new)
        is_blocking_copy = name == "copy_" and any(on_host) and not given.get("non_blocking")
        if stream is HOST or is_blocking_copy or is_read_by_host:
            stream.synchronize()
        return result


class _Work:
    """As in NCCL, it keeps its tensors alive until wait(), which holds up the current stream and not the host."""

    def __init__(self, tensors):
        self.tensors, self.done = tensors, streams.Event().record(NCCL)

    def wait(self):
        self.done.wait()
        self.tensors = None


def _as_nccl(collective):
    signature = inspect.signature(collective)

    def run(*args, **kwargs):
        given = dict(signature.bind(*args, **kwargs).arguments)
        is_async, output = given.pop("async_op", False), next(iter(signature.parameters))
        with _disable_current_modes(), torch.no_grad():
            copies = tree_map_only(torch.Tensor, torch.clone, given)  # Or gloo's threads would decide when to free.
            collective(**copies)
            for tensor, copy in zip(_tensors_in(given[output]), _tensors_in(copies[output]), strict=True):
                tensor.data.copy_(copy)
        if is_async:
            NCCL.wait_stream(current_stream())
        CHECKER.launch(NCCL if is_async else current_stream(), _tensors_in(given), _tensors_in(given[output]))
        return _Work(given) if is_async else None

    return run


def _uploading(to):
    """Every device is "cpu" here, so moving an offloaded tensor to the GPU would otherwise do nothing."""

    def run(tensor, *args, **kwargs):
        names_a_device = any(isinstance(value, (str, torch.device)) for value in (*args, *kwargs.values()))
        if names_a_device and CHECKER.allocation(tensor).on_host:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor, kwargs.get("non_blocking", False))
        return to(tensor, *args, **kwargs)

    return run


def _record_stream(tensor, stream):
    CHECKER.allocation(tensor).recorded_streams.add(stream)


@contextlib.contextmanager
def fake_gpu():
    from deepspeed.comm import comm

    collectives = {name: _as_nccl(getattr(dist, name)) for name in COLLECTIVES}
    with contextlib.ExitStack() as undo:
        undo.callback(set_accelerator, get_accelerator())
        set_accelerator(FakeGpu())
        undo.callback(Streams().synchronize)  # This makes the patch forget the fake streams.
        undo.enter_context(
            mock.patch.multiple(torch.Tensor, record_stream=_record_stream, to=_uploading(torch.Tensor.to))
        )
        undo.enter_context(mock.patch.multiple(dist, **collectives))
        # DeepSpeed's backend looked these two up when it started.
        gather, scatter = collectives["all_gather_into_tensor"], collectives["reduce_scatter_tensor"]
        undo.enter_context(mock.patch.multiple(comm.cdb, all_gather_function=gather, reduce_scatter_function=scatter))
        yield


def mark_what_is_offloaded(optimizer):
    if optimizer.offload_optimizer:
        masters = optimizer.fp32_partitioned_groups_flat
        shards = optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.values()
        weights = optimizer.fp16_partitioned_groups_flat if optimizer.offload_param else []
        for tensor in [*masters, *(master.grad for master in masters), *shards, *weights]:
            CHECKER.allocation(tensor).on_host = True
