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
# accelerate fills in an "auto" batch size from the loader.
loader = torch.utils.data.DataLoader(torch.randn(3 * 4 * accelerator.num_processes, 2, 8), batch_size=4)
engine, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-4), loader)

with zero3_ckpt.watch(engine) as report:
    for step, batch in enumerate(loader):
        loss = engine(*batch.to(next(model.parameters()).dtype).unbind(1))
        accelerator.backward(loss)
        optimizer.step()
        accelerator.print(f"step {step} on {accelerator.num_processes} ranks: loss {loss.item():.4f}")
accelerator.print(report)
torch.distributed.barrier()
