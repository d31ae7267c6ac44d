"""Runs one program on a ZeRO-3 engine and on torch's DistributedDataParallel, with the same optimizer."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support import training
from tests.support.jobs import WIDTH, Job


class DdpEngine:
    """DistributedDataParallel behind the methods of DeepSpeed's engine. `clip` is the config's `gradient_clipping`."""

    def __init__(self, module, optimizer, micro_batches, clip):
        self.module, self.optimizer, self.micro_batches, self.clip = module, optimizer, micro_batches, clip
        self.ddp = DistributedDataParallel(module, find_unused_parameters=True)
        self.count = 0

    def __call__(self, *args, **kwargs):
        return self.ddp(*args, **kwargs)

    def backward(self, loss):
        (loss / self.micro_batches).backward()

    def step(self):
        self.count += 1
        if self.count % self.micro_batches == 0:
            if self.clip:
                nn.utils.clip_grad_norm_(self.module.parameters(), self.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()


class DdpJob(Job):
    def __init__(self, **config):
        super().__init__(is_plain=True, **config)

    def engine(self, model, optimizer=training.sgd, micro_batches=1):
        model.to(training.device())
        return DdpEngine(model, optimizer(model), micro_batches, self.config.get("gradient_clipping"))


class Branching(nn.Module):
    """A stack whose blocks each have a branch that a call may skip. The scalar's last shard is all padding."""

    def __init__(self, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(_Block() for _ in range(depth))
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x, skipped=()):
        for index, block in enumerate(self.blocks):
            x = block(x, index not in skipped)
        return self.gain * x


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.branch = nn.Linear(WIDTH, WIDTH), nn.Parameter(0.1 * torch.randn(WIDTH - 1))

    def forward(self, x, has_branch):
        x = self.main(x).tanh()
        return x + nn.functional.pad(self.branch, (0, 1)) * x.cos() if has_branch else x


def assert_like_ddp(program, zero=None, tolerance=1e-5, **config):
    expected = DdpJob(**config).run(program)
    torch.testing.assert_close(Job(False, zero, **config).run(program), expected, atol=tolerance, rtol=tolerance)
