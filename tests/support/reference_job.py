"""Trains a policy against a reference engine that has no optimizer, as TRL does. Usage: reference_job.py ENDING"""

import os
import sys

import deepspeed
import torch

ending = sys.argv[1]
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed()


def make_engine(is_trained):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).requires_grad_(is_trained)
    optimizer = torch.optim.Adam(model.parameters()) if is_trained else None
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


policy, reference = make_engine(True), make_engine(False)
data = torch.ones(1, 4, device=policy.device)
reference(data)
if ending == "killed":
    os._exit(1)  # Like a launcher's signal, this runs no exit handler.
if ending == "raises":
    raise ValueError("the batch is empty")
if ending == "catches":
    try:
        reference(data[:, :3])
    except RuntimeError:
        sys.exit(1)
for _ in range(2):
    policy.backward(reference(policy(data)).sum())
    policy.step()
torch.distributed.destroy_process_group()  # Otherwise a gloo thread may abort the process as it exits.
