"""Trains adapters on 512 MiB of frozen weights, with the system's cap on memory. Usage: capped_job.py CONFIG MIB"""

import resource
import sys

import deepspeed
import psutil
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 2048
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
torch.distributed.barrier()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.scale = nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return x + self.frozen(x * self.scale).tanh()


class Model(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x.pow(2).mean()


with deepspeed.zero.Init(config_dict_or_path=sys.argv[1]):
    model = Model(Block() for _ in range(32))
optimizer = torch.optim.AdamW([block.scale for block in model])
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=sys.argv[1])
# The cap stands for a device's memory, so the interpreter, its libraries and the threads' stacks come on top of it.
shards = sum(parameter.ds_tensor.nbytes for parameter in model.parameters())
cap = psutil.Process().memory_info().data - shards + int(float(sys.argv[2]) * 2**20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for step in range(6):
    engine.backward(engine(torch.randn(3, WIDTH)))
    engine.step()
    print(f"finished step {step}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()  # Otherwise a gloo thread may abort the process as it exits.
