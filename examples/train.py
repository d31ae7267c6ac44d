"""Trains a small two-branch model under ZeRO-3. Start it with any of the launcher scripts in launch/."""

import argparse
import os
from pathlib import Path

import deepspeed
import torch
from ranks import default_config, join_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import zero3_ckpt.patch  # the one line; ZERO3_CKPT=0 turns it off

WIDTH = 128


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(self.norm(x)).tanh())


class TwoBranches(nn.Module):
    """Each block serves a reference branch and then the main one."""

    def __init__(self, depth: int, checkpointing: str) -> None:
        super().__init__()
        self.checkpointing = checkpointing
        self.stem, self.head = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, data: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
        x, reference = self.stem(data), self.stem(reference)
        for block in self.blocks:

            def both(x: torch.Tensor, reference: torch.Tensor, block: nn.Module = block) -> tuple[torch.Tensor, ...]:
                reference = block(reference)
                return block(x + 0.1 * reference), reference

            if self.checkpointing == "reentrant":  # one checkpoint for each branch
                reference = checkpoint(block, reference, use_reentrant=True)
                x = checkpoint(block, x + 0.1 * reference, use_reentrant=True)
            elif self.checkpointing == "nonreentrant":  # one around both
                x, reference = checkpoint(both, x, reference, use_reentrant=False)
            else:
                x, reference = both(x, reference)
        return (self.head(x) - data.sum(1, keepdim=True)).pow(2).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", help="a DeepSpeed config (default: from ds_configs/, to suit the machine)")
    parser.add_argument("--checkpointing", choices=["nonreentrant", "reentrant", "off"], default="nonreentrant")
    parser.add_argument("--depth", type=int, default=12)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--report", type=Path, help="save rank 0's report here")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    arguments = parser.parse_args()

    join_ranks()
    torch.manual_seed(0)
    model = TwoBranches(arguments.depth, arguments.checkpointing)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=arguments.config or default_config())

    torch.manual_seed(engine.global_rank)
    batch = torch.randn(2, engine.train_micro_batch_size_per_gpu(), 8).to(engine.device, next(model.parameters()).dtype)
    with zero3_ckpt.watch(engine) as report:
        for step in range(arguments.steps):
            loss = engine(*batch)
            engine.backward(loss)
            engine.step()
            if engine.global_rank == 0:
                print(f"step {step} on {os.environ['WORLD_SIZE']} ranks: loss {loss.item():.4f}", flush=True)
    if engine.global_rank == 0:
        print(report, flush=True)
        if arguments.report:
            report.save(arguments.report)
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
