"""The models that the benchmark trains."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Workload:
    pattern: str  # single, siamese, or two_branch_lora
    depth: int
    width: int
    tokens: int = 4

    @property
    def block_elements(self) -> int:
        return 2 * self.width**2


class Block(nn.Module):
    def __init__(self, width: int, lora: bool) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.requires_grad_(not lora)
        self.adapter = nn.Sequential(nn.Linear(width, 2, False), nn.Linear(2, width, False)) if lora else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        change = self.down(self.up(self.norm(x)).tanh())
        return x + 0.1 * (change if self.adapter is None else change + self.adapter(x))


class Model(nn.Module):
    """Every pattern uses non-reentrant checkpoints, on which stock does not crash."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.pattern = workload.pattern
        self.stem = nn.Linear(2, workload.width)
        self.blocks = nn.ModuleList(Block(workload.width, "lora" in self.pattern) for _ in range(workload.depth))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        branches = [self.stem(data) for data in inputs[: 1 if self.pattern == "single" else 2]]
        if self.pattern == "two_branch_lora":
            for block in self.blocks:
                branches = checkpoint(lambda *xs, block=block: [block(x) for x in xs], *branches, use_reentrant=False)
        else:
            for index in range(len(branches)):
                for block in self.blocks:
                    branches[index] = checkpoint(block, branches[index], use_reentrant=False)
        return torch.stack(branches).prod(0).pow(2).mean()
