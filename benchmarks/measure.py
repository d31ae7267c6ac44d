"""Measures one workload on several engines, on the rank that calls it."""

import ctypes
import gc
import os
import statistics
import time

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import Model, Workload

import zero3_ckpt

WARM_UP = 3  # DeepSpeed prefetches once it has recorded a step
TORCH_LINEAR = torch.nn.functional.linear


class Mallinfo(ctypes.Structure):
    _fields_ = [("counters", ctypes.c_size_t * 10)]


class Recorder(TorchDispatchMode):
    """Sees every operator of every engine alike: samples allocated bytes after each, and adds up the collectives."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        if device.type == "cpu":
            mallinfo = ctypes.CDLL(None).mallinfo2
            mallinfo.restype = Mallinfo
            self.allocated = lambda: sum(mallinfo().counters[4:8:3])  # mapped, and in use in the arenas
        else:
            self.allocated = deepspeed.get_accelerator().memory_allocated
        self.start = self.peak = self.allocated()
        self.gathered = self.reduced = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "_allgather_base" in str(operator):
            self.gathered += args[0].numel()
        elif "_reduce_scatter_base" in str(operator):
            self.reduced += args[1].numel()
        result = operator(*args, **(kwargs or {}))
        self.peak = max(self.peak, self.allocated())
        return result


def zero3(model: Model, optimizer: torch.optim.Optimizer, workload: Workload, engine_name: str):
    (zero3_ckpt.uninstall if engine_name == "stock" else zero3_ckpt.install)()
    os.environ["ZERO3_CKPT_EAGER_REDUCE"] = "0" if engine_name == "patched-late-reduce" else "1"
    block = workload.block_elements
    zero = {
        "stage": 3,
        "stage3_param_persistence_threshold": 4 * workload.width,
        "stage3_prefetch_bucket_size": block,
        "stage3_max_live_parameters": 3 * block,
        "stage3_max_reuse_distance": 0,
        "reduce_bucket_size": 3 * block // 2,
    }
    config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "gradient_clipping": 0.0}
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config={**config, "zero_optimization": zero})[0]
    if engine_name == "patched-guard":
        zero3_ckpt.check_ranks(engine)
    return lambda inputs: engine.backward(engine(inputs)), engine.step, engine.destroy


def fsdp2(model: Model, device: torch.device):
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = sgd(model)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # ZeRO-3 keeps its gradient shards too

    return lambda inputs: model(inputs).backward(), step, lambda: None


def sgd(model: Model) -> torch.optim.Optimizer:
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1e-3)


class Run:
    """One engine with its own copy of the model."""

    def __init__(self, workload: Workload, engine_name: str) -> None:
        self.device = torch.device(deepspeed.get_accelerator().current_device_name())
        torch.manual_seed(0)
        model = Model(workload).to(self.device)
        self.inputs = torch.randn(2, workload.tokens, 2, device=self.device)
        self.elements = sum(p.numel() for p in model.parameters())
        self.trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self.backward, self.step, self.destroy = (
            fsdp2(model, self.device) if engine_name == "fsdp2" else zero3(model, sgd(model), workload, engine_name)
        )
        self.linear = TORCH_LINEAR if engine_name == "fsdp2" else torch.nn.functional.linear
        self.seconds: list[float] = []

    def differentiate(self) -> None:
        torch.nn.functional.linear = self.linear  # ZeRO-3 swaps it for the whole process
        self.backward(self.inputs)

    def time_a_step(self) -> None:
        started = time.perf_counter()
        self.differentiate()
        self.step()
        deepspeed.get_accelerator().synchronize()
        self.seconds.append(time.perf_counter() - started)

    def finish(self) -> dict[str, float]:
        gc.collect()
        with Recorder(self.device) as recorder:
            self.differentiate()
        self.step()
        self.destroy()
        return {
            "peak_mib": (recorder.peak - recorder.start) / 2**20,
            "gathered": recorder.gathered / self.elements,
            "reduced": recorder.reduced / self.trained,
            "ms": 1000 * statistics.median(self.seconds[WARM_UP:]),
        }


def measure(workload: Workload, engine_names: list[str], steps: int) -> dict[str, dict[str, float]]:
    runs = {name: Run(workload, name) for name in engine_names}
    for _ in range(WARM_UP + steps):
        for run in runs.values():  # in turn, so that a machine that speeds up or slows down does so for all
            run.time_a_step()
    return {name: run.finish() for name, run in runs.items()}
