"""A tower and its running average, as in MoCo and BYOL: SCRIPT=examples/momentum_towers.py launch/deepspeed.sh

The model is plain PyTorch. It is trained under DDP and under ZeRO-3, and the two are compared.
"""

import copy

import deepspeed
import torch
from ranks import CONFIGS, join_ranks
from torch import nn

import zero3_ckpt.patch  # noqa: F401

WIDTH, STEPS, MOMENTUM = 32, 5, 0.9


class MomentumTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.online = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(4)))
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            for average, current in zip(self.target.parameters(), self.online.parameters(), strict=True):
                average.lerp_(current, 1 - MOMENTUM)
            keys = self.target(keys)
        scores = 100 * self.online(queries) @ keys.T
        return nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def views(step: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(100 * step + torch.distributed.get_rank())
    return (torch.randn(4, WIDTH, generator=generator) + torch.randn(2, 4, WIDTH, generator=generator) / 10).to(device)


join_ranks()
device = torch.device(deepspeed.get_accelerator().current_device_name())
torch.manual_seed(0)
plain = MomentumTowers().to(device)
start, sharded = copy.deepcopy(plain), copy.deepcopy(plain)

ddp, optimizer = nn.parallel.DistributedDataParallel(plain), torch.optim.AdamW(plain.online.parameters(), eps=1e-4)
for step in range(STEPS):
    ddp(*views(step)).backward()
    nn.utils.clip_grad_norm_(plain.parameters(), 1.0)  # The DeepSpeed config has the same.
    optimizer.step()
    optimizer.zero_grad()

optimizer = torch.optim.AdamW(sharded.online.parameters(), eps=1e-4)
engine, *_ = deepspeed.initialize(model=sharded, optimizer=optimizer, config=str(CONFIGS / "zero3_cpu_ranks.json"))
for step in range(STEPS):
    engine.backward(engine(*views(step)))
    engine.step()

moved, apart = (
    max((a - b).abs().max().item() for a, b in zip(plain.parameters(), other.parameters(), strict=True))
    for other in (start, sharded)
)
print(f"The weights moved by up to {moved:.1e}, and differ from DDP's by up to {apart:.1e}.", flush=True)
