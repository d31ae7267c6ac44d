"""A script that never imports the package, and crashes on stock. `diverge` sends ranks to different blocks."""

import sys

import deepspeed
import torch
from torch.utils.checkpoint import checkpoint

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()
rank = torch.distributed.get_rank()


class Twice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        block = self.blocks[rank if "diverge" in sys.argv else 0]
        return checkpoint(block, checkpoint(block, x, use_reentrant=True), use_reentrant=True).sum()


model = Twice()
config = {"train_batch_size": 2, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
for step in range(2):
    engine.backward(engine(torch.ones(1, 4, device=engine.device, requires_grad=True)))
    engine.step()
    print(f"finished step {step}", flush=True)
torch.distributed.barrier()
torch.distributed.destroy_process_group()  # Otherwise a gloo thread may abort the process as it exits.
