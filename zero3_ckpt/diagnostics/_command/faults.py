"""One rank of `zero3-ckpt check`: trains a small model that provokes each fault, stock and then patched."""

import copy
import gc
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import zero3_ckpt
from zero3_ckpt._compat import module_tree
from zero3_ckpt.diagnostics import _probes

WIDTH = 16
DEPTH = 8
STEPS = 3


@dataclass
class Pattern:
    """A way of calling the model, which shows one of stock's faults."""

    branches: int = 1
    keyword: bool = False
    frozen: bool = False
    reentrant: bool | None = None
    bucket: int = 300
    judges_gradients: bool = False


FAULTS = {
    "a block called twice is not released": Pattern(branches=2),
    "a keyword input is not released": Pattern(keyword=True),
    "frozen weights outlive their checkpoint": Pattern(frozen=True, reentrant=True),
    "two gradients meet in the reduce bucket": Pattern(branches=2, reentrant=True, bucket=100_000),
    "a second gradient overwrites the first": Pattern(branches=2, reentrant=True),
    "full-size gradients wait between branches": Pattern(branches=2, reentrant=False, judges_gradients=True),
}


class Block(nn.Module):
    """One layer of the model that the check trains."""

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH, requires_grad=not frozen)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.tanh(x @ self.weight)


class Towers(nn.Module):
    """A stack of blocks that is called as its `Pattern` says."""

    def __init__(self, pattern: Pattern) -> None:
        super().__init__()
        self.pattern = pattern
        self.stem = nn.Linear(2, WIDTH)
        self.blocks = nn.ModuleList(Block(pattern.frozen) for _ in range(DEPTH))

    def forward(self, step: int, rank: int) -> Tensor:
        generator = torch.Generator().manual_seed(2 * step + rank)
        losses = []
        for _ in range(self.pattern.branches):
            x = self.stem(torch.randn(4, 2, generator=generator).to(deepspeed.get_accelerator().current_device_name()))
            for block in self.blocks:
                if self.pattern.reentrant is not None:
                    x = checkpoint(block, x, use_reentrant=self.pattern.reentrant)
                else:
                    x = block(x=x) if self.pattern.keyword else block(x)
            losses.append(x.pow(2).mean())
        return torch.stack(losses).sum()


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module_tree.parameters(model) if parameter.requires_grad]


def _train_plainly(model: nn.Module) -> list[nn.Parameter]:
    optimizer = torch.optim.SGD(_trained(model), lr=0.05)
    for step in range(STEPS):
        ((model(step, 0) + model(step, 1)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return _trained(model)


def provoke(pattern: Pattern) -> str:
    """What went wrong, or an empty string."""
    torch.manual_seed(0)
    model = Towers(pattern).to(deepspeed.get_accelerator().current_device_name())
    expected = _train_plainly(copy.deepcopy(model))
    nothing_kept = dict.fromkeys(["max_reuse_distance", "prefetch_bucket_size", "param_persistence_threshold"], 0)
    zero = {"stage": 3, "reduce_bucket_size": pattern.bucket, **{f"stage3_{k}": v for k, v in nothing_kept.items()}}
    config: dict[str, Any] = {"train_batch_size": 8, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.SGD(_trained(model), lr=0.05)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config={**config, "zero_optimization": zero})[0]
    try:
        with zero3_ckpt.watch(engine) as report:
            for step in range(STEPS):
                engine.backward(engine(step, dist.get_rank()))
                engine.step()
        actual = [safe_get_full_fp32_param(parameter) for parameter in _trained(model)]
    except Exception as error:
        return f"crash ({type(error).__name__})"
    finally:
        engine.destroy()
    if not all(torch.allclose(a, e, atol=1e-5) for a, e in zip(actual, expected, strict=True)):
        return "WRONG WEIGHTS"
    if pattern.judges_gradients and report.gradient_peak_bytes > report.model_bytes / 2:
        return f"{report.gradient_peak_bytes / report.model_bytes:.0%} of the gradient waits"
    return f"{report.backward_peak_share:.0%} of the model gathered" if report.backward_peak_share > 0.5 else ""


def main(result: Path) -> None:
    accelerator = deepspeed.get_accelerator()
    devices = 1 if accelerator.device_name() == "cpu" else accelerator.device_count()
    os.environ["LOCAL_RANK"] = str(int(os.environ["RANK"]) % devices)
    accelerator.set_device(int(os.environ["LOCAL_RANK"]))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    backend = accelerator.communication_backend_name() if devices > 1 else "gloo"
    deepspeed.init_distributed(backend)
    gc.freeze()  # DeepSpeed calls gc.collect() often
    faults: dict[str, list[str]] = {fault: [] for fault in FAULTS}
    with _probes.without_cpu_staging():
        zero3_ckpt.uninstall()
        for fault, pattern in FAULTS.items():
            faults[fault].append(provoke(pattern))
    zero3_ckpt.install()  # The patched run is exactly what a user's would be.
    for fault, pattern in FAULTS.items():
        faults[fault].append(provoke(pattern))
    dist.barrier()
    if dist.get_rank() == 0:
        result.write_text(json.dumps({"accelerator": f"{accelerator.device_name()} over {backend}", "faults": faults}))
    dist.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
