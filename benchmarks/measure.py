"""Measures one workload on one engine, on the rank that calls it."""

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
    torch.nn.functional.linear = TORCH_LINEAR  # ZeRO-3 swaps it for the whole process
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


def measure(workload: Workload, engine_name: str, steps: int) -> dict[str, float]:
    accelerator = deepspeed.get_accelerator()
    device = torch.device(accelerator.current_device_name())
    torch.manual_seed(0)
    model = Model(workload).to(device)
    elements = sum(p.numel() for p in model.parameters())
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    differentiate, step, destroy = (
        fsdp2(model, device) if engine_name == "fsdp2" else zero3(model, sgd(model), workload, engine_name)
    )
    inputs = torch.randn(2, workload.tokens, 2, device=device)
    seconds = []
    for _ in range(WARM_UP + steps):
        started = time.perf_counter()
        differentiate(inputs)
        step()
        accelerator.synchronize()
        seconds.append(time.perf_counter() - started)
    gc.collect()
    with Recorder(device) as recorder:
        differentiate(inputs)
    step()
    destroy()
    return {
        "peak_mib": (recorder.peak - recorder.start) / 2**20,
        "gathered": recorder.gathered / elements,
        "reduced": recorder.reduced / trained,
        "ms": 1000 * statistics.median(seconds[WARM_UP:]),
    }
