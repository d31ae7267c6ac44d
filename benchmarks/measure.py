"""Trains one job on one engine, and measures it on the rank that calls this."""

import ctypes
import gc
import logging
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from tuned_fsdp2 import shard_tuned
from workloads import Job

import zero3_ckpt

ENGINES = ["stock", "patched", "fsdp2"]
VARIABLES = {
    "late-reduce": {"ZERO3_CKPT_EAGER_REDUCE": "0"},
    "uneven-ranks": {"ZERO3_CKPT_UNEVEN_RANKS": "1"},
    "self-check": {"ZERO3_CKPT_SELF_CHECK": "all"},
}
TORCH_LINEAR = torch.nn.functional.linear
LLAMA_8B_WIDTH = 4096
_LIBC = ctypes.CDLL(None)


def start_quietly(backend: str | None) -> None:
    warnings.simplefilter("ignore")
    for name in ("DeepSpeed", "zero3_ckpt", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # FSDP2 has plain gloo too.
    deepspeed.init_distributed(backend)


def zero3_settings(width: int, is_real_size: bool, limit: int | None) -> dict[str, object]:
    """transformers' ZeRO-3 file. For a narrow model, its two limits of 1e9 shrink with the size of a layer."""
    limit = limit or int(1e9 if is_real_size else 1e9 * (width / LLAMA_8B_WIDTH) ** 2)
    return {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": width**2,
        "stage3_prefetch_bucket_size": int(0.9 * width**2),
        "stage3_param_persistence_threshold": 10 * width,
        "stage3_max_live_parameters": limit,
        "stage3_max_reuse_distance": limit,
    }


class Collectives(TorchDispatchMode):
    """Counts every engine's collectives alike, from below."""

    def __init__(self) -> None:
        super().__init__()
        self.calls, self.elements = Counter(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if operator.namespace == "c10d" and any(kind in str(operator) for kind in ("gather", "reduce")):
            self.calls["gathers" if "gather" in str(operator) else "reductions"] += 1
            self.elements += max(leaf.numel() for leaf in tree_leaves(args) if torch.is_tensor(leaf))
        return operator(*args, **(kwargs or {}))


class _MallocCounters(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


def heap_bytes() -> int:
    """The bytes that malloc has handed out."""
    mallinfo = _LIBC.mallinfo2
    mallinfo.restype = _MallocCounters
    values = mallinfo().values
    return values[4] + values[7]  # These are the mapped bytes, and those in use in the arenas.


class HeapSampler(TorchDispatchMode):
    """Reads the heap's size after every operator."""

    def __init__(self) -> None:
        super().__init__()
        self.start = self.peak = heap_bytes()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        self.peak = max(self.peak, heap_bytes())
        return result


def sgd(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-6)


class Run:
    """One engine with its own copy of the model. A real-size model is never whole, and its values mean nothing."""

    def __init__(
        self,
        job: Job,
        engine_name: str,
        dtype: torch.dtype,
        is_real_size: bool = False,
        limit: int | None = None,
        node_size: int = 1,
        make_optimizer: Callable[[torch.nn.Module], torch.optim.Optimizer] = sgd,
    ) -> None:
        """A `node_size` above 1 means hpZ for ZeRO-3. FSDP2 then shards inside each node, and replicates across."""
        self.node_size = node_size
        self.zero3_settings = {**zero3_settings(job.width, is_real_size, limit), "zero_hpz_partition_size": node_size}
        self.job, self.dtype, self.is_fsdp2 = job, dtype, engine_name in ("fsdp2", "tuned-fsdp2")
        self.device = torch.device(deepspeed.get_accelerator().current_device_name())
        torch.manual_seed(0)
        with torch.device("meta" if is_real_size else self.device):
            model, units = job.build()
        model.to(dtype)
        self.elements = sum(p.numel() for p in model.parameters())
        if self.is_fsdp2:
            self._shard(model, units, engine_name, limit)
        if is_real_size:
            model.to_empty(device=self.device)  # Pages that nothing touches take no memory.
        self.optimizer = make_optimizer(model)
        self.model = model if self.is_fsdp2 else self._initialize(model, engine_name)
        self.linear = TORCH_LINEAR if self.is_fsdp2 else torch.nn.functional.linear

    def _shard(self, model: torch.nn.Module, units: list[torch.nn.Module], engine_name: str, limit: int | None) -> None:
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()  # ZeRO-3 trains float32 copies too.
        ranks = dist.get_world_size()
        shape = {"shards": ranks}
        if self.node_size > 1:
            shape = {"nodes": ranks // self.node_size, "shards": self.node_size}
        options = {
            "mesh": dist.init_device_mesh(self.device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)),
            "mp_policy": MixedPrecisionPolicy(self.dtype, cast_forward_inputs=False),
        }
        if engine_name == "tuned-fsdp2":
            shard_tuned(model, units, self.zero3_settings["stage3_max_live_parameters"], **options)
            return
        for module in (*units, model):  # If ZeRO-3 may keep the whole model, so may FSDP2.
            fully_shard(module, reshard_after_forward=(limit or 0) < self.elements, **options)

    def _initialize(self, model: torch.nn.Module, engine_name: str) -> deepspeed.DeepSpeedEngine:
        (zero3_ckpt.uninstall if engine_name == "stock" else zero3_ckpt.install)()
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "gradient_clipping": 0.0,
            "bf16": {"enabled": self.dtype is torch.bfloat16},
            "timers": {"throughput": {"enabled": False}},  # It synchronizes a GPU at every forward.
            "zero_optimization": self.zero3_settings,
        }
        with mock.patch.dict(os.environ, VARIABLES.get(engine_name, {})):
            engine = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)[0]
        if engine_name == "guard":
            zero3_ckpt.check_ranks(engine)
        return engine

    def differentiate(self) -> None:
        assert torch.autograd.is_multithreading_enabled(), "a patched engine has turned threads off for the others"
        torch.nn.functional.linear = self.linear  # ZeRO-3 swaps it for the whole process.
        loss = self.job.loss(self.model, self.device, self.dtype)
        loss.backward() if self.is_fsdp2 else self.model.backward(loss)

    def update(self) -> None:
        if self.is_fsdp2:
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=False)  # ZeRO-3 keeps its gradient shards too.
        else:
            self.model.step()

    def step(self) -> None:
        self.differentiate()
        self.update()

    def time_a_step(self) -> float:
        started = time.perf_counter()
        self.step()
        deepspeed.get_accelerator().synchronize()
        return time.perf_counter() - started

    def measure_and_close(self) -> dict[str, float]:
        with Collectives() as seen:
            peak = self.peak_bytes(self.differentiate)
            self.update()
        peak += self.free_kept_weights()
        self.close()
        return {"peak": peak, "traffic": seen.elements / self.elements, **seen.calls}

    def free_kept_weights(self) -> int:
        """Returns the bytes of the weights that stay gathered between steps, which `peak_bytes` does not count."""
        if self.is_fsdp2:
            return 0
        allocated = heap_bytes if self.device.type == "cpu" else deepspeed.get_accelerator().memory_allocated
        gc.collect()  # Emptying the cache also collects garbage, which would otherwise count as kept weights.
        before = allocated()
        self.model.empty_partition_cache()
        return before - allocated()

    def close(self) -> None:
        if not self.is_fsdp2:
            self.model.destroy()

    def peak_bytes(self, work) -> int:
        """The most that torch's allocator holds during the work, above what it holds between steps."""
        gc.collect()  # If older garbage were collected during the work, the peak would read too low.
        if self.device.type != "cpu":
            accelerator = deepspeed.get_accelerator()
            accelerator.reset_peak_memory_stats()
            before = accelerator.memory_allocated()
            work()
            # Active bytes include what has been freed but still waits for a stream.
            return accelerator.memory_stats()["active_bytes.all.peak"] - before
        with HeapSampler() as heap:  # torch's profiler would miss what gloo's own threads free.
            work()
        return heap.peak - heap.start
