"""The model of train.py in an accelerate loop. Start it with launch/accelerate.sh."""

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from ranks import join_ranks, on_cpu
from train import TwoBranches

import zero3_ckpt.patch

join_ranks()
# Accelerator(cpu=True) would silently train with DDP.
accelerator = Accelerator(kwargs_handlers=[InitProcessGroupKwargs(backend="gloo")] if on_cpu() else [])
torch.manual_seed(0)
model = TwoBranches(depth=12, checkpointing="reentrant")
engine, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-4))

torch.manual_seed(accelerator.process_index)
batch = torch.randn(2, 4, 8).to(engine.device, next(model.parameters()).dtype)
with zero3_ckpt.watch(engine) as report:
    for step in range(3):
        loss = engine(*batch)
        accelerator.backward(loss)
        optimizer.step()
        accelerator.print(f"step {step} on {accelerator.num_processes} ranks: loss {loss.item():.4f}")
accelerator.print(report)
torch.distributed.barrier()
