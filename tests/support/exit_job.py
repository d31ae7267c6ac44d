"""Rank 0 reads a weight after the other rank has come to its end. Usage: exit_job.py HOW BACKEND"""

import os
import sys
import time

import torch
import torch.distributed as dist

import zero3_ckpt.patch
from tests.support import ranks
from tests.support.jobs import Job, stack, weights

how, backend = sys.argv[1:]
ranks.join(int(os.environ["RANK"]), 2, backend)
job, rank = Job(), dist.get_rank()
engine = job.engine(model := stack())
job.train(engine, 1)
expected = weights(model)["0.1.0.weight"]
if how == "fails":
    if rank == 1:
        sys.exit(3)
    job.train(engine, 1)
if how == "destroyed":
    dist.destroy_process_group()
if how == "killed" and rank == 1:
    os._exit(0)
if rank == 0:
    time.sleep(1)
    try:
        print("rank 0 is right:", torch.equal(model[1][0].weight, expected), flush=True)
    except zero3_ckpt.Zero3CkptError as error:
        print(error, flush=True)
