"""Measures what `report --device-memory` needs: the engine's own tensors, and the rest of the device's memory."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._access.views import LazyView
from zero3_ckpt._compat import engines, module_tree, torch_internals
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.blocks import find_blocks
from zero3_ckpt._core.calls import graph
from zero3_ckpt._core.watched_shards import WatchedShard
from zero3_ckpt._patches import patch
from zero3_ckpt.diagnostics import _probes
from zero3_ckpt.diagnostics._fit.search import Footprint
from zero3_ckpt.diagnostics._probes import Parameter
from zero3_ckpt.diagnostics._report.report import Report

_STEPS_IN_DETAIL = 4  # Sampling at every autograd node is slow, so later steps are sampled at modules alone.


class _Heap:
    """torch keeps no count of a CPU's tensors. So they are counted once, and then followed through glibc's malloc."""

    class _Counters(ctypes.Structure):
        """glibc's `struct mallinfo2`."""

        _fields_ = [("values", ctypes.c_size_t * 10)]

    def __init__(self) -> None:
        self._mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
        self._not_tensors = 0
        if self._mallinfo is not None:
            self._mallinfo.restype = self._Counters

    def recount(self) -> None:
        found = gc.get_objects()
        tensors = [item for item in found if type(item) in (Tensor, torch.nn.Parameter)]
        tensors += [item for item in found if issubclass(type(item), WatchedShard)]
        self._not_tensors += self.memory_allocated() - _bytes_of(t for t in tensors if t.is_cpu)

    def memory_allocated(self) -> int:
        values = self._mallinfo().values if self._mallinfo else [0] * 10
        return values[4] + values[7] - self._not_tensors  # These are the mapped bytes, and those in use in arenas.

    def max_memory_allocated(self) -> int:
        return 0


class FootprintMeter:
    """Owns the `Footprint` of one engine. A `Watcher` tells it when to take a sample."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, sizes: dict[Parameter, int], report: Report) -> None:
        self._engine = engine
        self._optimizer = engines.optimizer_of(engine)
        self._sizes = sizes
        self._report = report
        self._is_cpu = get_accelerator().device_name() == "cpu"
        self._memory: Any = _Heap() if self._is_cpu else get_accelerator()
        self.blocks = set(find_blocks(engine.module, sys.maxsize)[0])
        self._found = _describe(engine, sizes, self.blocks, is_gpu=not self._is_cpu)
        self._states = self._peak = self._waiting_on_stock = self._unfollowed = 0
        self._is_new_step = True
        self._is_on = True
        undo.callback(setattr, self, "_is_on", False)
        patch(undo, engine, "engine.backward", self._backward)
        self._count_states()

    def forward_begins(self) -> None:
        if not self._is_new_step:
            return
        if self._is_cpu and self._report.steps < _STEPS_IN_DETAIL:
            self._memory.recount()
            if self._report.steps == 1:
                # The first step's heap also grew by libraries' caches.
                self._found.busiest = self._found.between_blocks = 0
        self._is_new_step = False
        self._waiting_on_stock = 0
        self._peak = self._memory.max_memory_allocated()
        self._found.idle = max(0, self._rest(self._memory.memory_allocated()))

    def stepped(self) -> None:
        self._is_new_step = True
        self._count_states()

    def sample(self, in_autograd: Collection[Parameter] | None = None) -> None:
        """It leaves the device's own peak counter alone, which the user may be reading too."""
        if not self._is_on or self._is_new_step:
            return
        if in_autograd is not None and not self._report.patched:
            self._waiting_on_stock = sum(self._sizes.get(parameter, 0) for parameter in in_autograd)
        peak = self._memory.max_memory_allocated()
        allocated = peak if peak > self._peak else self._memory.memory_allocated()
        self._peak = peak
        if allocated - self._states > self._found.busiest:
            self._found.busiest = max(self._found.busiest, self._rest(allocated))
            self._report.footprint = vars(self._found).copy()

    def sample_between_blocks(self, *_: object) -> None:
        """This is where gathers and reductions need their buffers."""
        if self._is_on and not self._is_new_step:
            self._found.between_blocks = max(self._found.between_blocks, self._rest(self._memory.memory_allocated()))
            self.sample()

    def follow_backward(self, outputs: Iterable[Tensor]) -> None:
        """A loss or an attention may need the most memory inside a single node, where no module's hook runs."""
        if self._report.steps < _STEPS_IN_DETAIL:
            start = self._unfollowed
            self._unfollowed = torch_internals.next_sequence_number()
            for node in graph.walk(graph.exits(outputs, start), start, self._unfollowed, {}):
                node.register_hook(lambda *_: self.sample())

    def _backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        self.follow_backward([loss] if isinstance(loss, Tensor) else [])
        return backward(loss, *args, **kwargs)

    def _rest(self, allocated: int) -> int:
        gathered = (p for p in self._sizes if _probes.is_gathered(p) and not _probes.is_its_own_shard(p))
        explained = self._states + self._waiting_on_stock + sum(map(self._sizes.__getitem__, gathered))
        explained += _bytes_of(filter(get_accelerator().on_accelerator, _probes.hpz_shards(self._sizes)))
        if self._report.patched:  # On stock, `.grad` is a view of the bucket.
            explained += sum(size for p, size in self._sizes.items() if _probes.has_full_gradient(self._engine, p))
        else:
            explained += sum(self._sizes.get(p, 0) for p in _probes.still_in_a_gather_buffer(self._engine))
        return allocated - explained

    def _count_states(self) -> None:
        found = self._found
        optimizer = self._optimizer
        shards = [parameter.ds_tensor for parameter in self._sizes]
        tensors = list(shards)
        if optimizer is not None:
            masters = optimizer.fp32_partitioned_groups_flat
            states = _probes.optimizer_states(self._engine)
            gradients, buckets = _probes.gradient_buffers(optimizer)
            tensors.extend([*masters, *states, *gradients, *buckets])
            found.gradient_bytes_each = max(gradient.itemsize for gradient in gradients)
            if _bytes_of(masters) and _bytes_of(masters + shards) == _bytes_of(shards):
                found.master_bytes_each = 0
            if self._report.steps and _bytes_of(masters):
                found.state_bytes_each = round(4 * _bytes_of(states) / _bytes_of(masters))
            found.step_bytes_each = 4 + _temporary_bytes_each(optimizer.optimizer, found)
        self._states = _bytes_of(tensor for tensor in tensors if get_accelerator().on_accelerator(tensor))
        self._report.footprint = vars(found).copy()


def _temporary_bytes_each(optimizer: Any, found: Footprint) -> int:
    """What a step needs for each element, beside the float32 gradient."""
    settings = getattr(optimizer, "defaults", {})
    home = type(optimizer).__module__
    if settings.get("fused") or home.startswith(("deepspeed.ops", "bitsandbytes")):
        temporaries = 0
    elif found.is_gpu and home.startswith("torch.optim") and settings.get("foreach") is not False:
        temporaries = 4
    else:
        temporaries = max(found.state_bytes_each, 4 * bool(settings.get("weight_decay")))
    return max(temporaries, found.gradient_bytes_each % 4)  # A 16-bit gradient is joined before it is cast.


def _describe(engine: engines.Engine, sizes: dict[Parameter, int], blocks: set[Any], is_gpu: bool) -> Footprint:
    def size(parameters: Iterable[Parameter]) -> int:
        return sum(sizes.get(parameter, 0) for parameter in parameters)

    model = engine.module
    optimizer = engines.optimizer_of(engine)
    trained = {p for group in optimizer.fp16_groups for p in group} if optimizer else set()
    in_blocks = [set(module_tree.parameters(block)) for block in blocks]
    modules = list({frozenset(module_tree.own_parameters(module)) for module in module_tree.modules(model)})
    second, largest = sorted([0, 0, *map(size, modules)])[-2:]
    ranks = torch.distributed.get_world_size(engines.process_group(engine))
    return Footprint(
        ranks=ranks,
        # torchrun sets the first of these, and DeepSpeed's launcher the second.
        ranks_per_node=int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or ranks),
        hpz_ranks=int(engine.zero_hpz_partition_size()),
        has_plain_shards=int(_probes.has_plain_shards(engine, sizes)),
        is_gpu=int(is_gpu),
        uses_gloo=int(torch.distributed.get_backend(engines.process_group(engine)) == "gloo"),
        micro_batch=engine.train_micro_batch_size_per_gpu(),
        offloads_parameters=int(
            engine.zero_offload_param() is not None and engine.zero_offload_param().device != "none"
        ),
        offloads_optimizer=int(bool(optimizer and optimizer.offload_optimizer)),
        sub_group=int(engine.zero_sub_group_size()),
        trained_elements=sum(parameter.ds_numel for parameter in trained),
        largest_trained_elements=max((parameter.ds_numel for parameter in trained), default=0),
        block=max(map(size, in_blocks), default=0),
        largest_module=largest,
        second_module=second,
        largest_joint_module=max((size(module) for module in modules if len(module) > 1), default=0),
        trained_in_block=max((size(block & trained) for block in in_blocks), default=0),
        trained_in_module=max(size(module & trained) for module in modules),
    )


@outside_modes
def _bytes_of(tensors: Iterable[Tensor]) -> int:
    """Views of one buffer count once. Lazy views and released parameters hold nothing."""
    tensors = [tensor for tensor in tensors if not isinstance(tensor, LazyView)]
    storages = [tensor.untyped_storage() for tensor in tensors if torch._C._has_storage(tensor)]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())
