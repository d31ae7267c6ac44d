"""A job whose ranks go wrong, for tests in which a rank has to exit. Usage: faulty_job.py SCENARIO [STORE_FILE]"""

import contextlib
import os
import sys
import time

import deepspeed
import torch
import torch.distributed as dist

import zero3_ckpt.patch
from zero3_ckpt._channel import watchdog

scenario, rank = sys.argv[1], int(os.environ["RANK"])
watchdog.LONG_WAIT = 1.0 if scenario in ("diverges", "is_slow") else 30.0
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
if sys.argv[2:]:
    dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
deepspeed.init_distributed("gloo")


class Model(torch.nn.ModuleList):
    def forward(self, x, depth=3, fails=False):
        for index, block in enumerate(self[:depth]):
            x = block(x).tanh()
            if fails and index == 1:
                x.register_hook(lambda _: 1 / 0)
        return x.sum()


model = Model(torch.nn.Linear(4, 4) for _ in range(3))
zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0, "reduce_bucket_size": 20}
config = {"train_batch_size": 2, "zero_optimization": zero}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
data = torch.ones(1, 4)
if scenario == "stalls":
    zero3_ckpt.check_ranks(engine, timeout=1)
try:
    for step in range(3):
        is_odd_one_out = step == 1 and rank == 1
        if is_odd_one_out and scenario == "retries":
            with contextlib.suppress(ZeroDivisionError):
                engine.backward(engine(data, fails=True))
        if is_odd_one_out and scenario in ("diverges", "stalls"):
            time.sleep(3 if scenario == "diverges" else 9)
            sys.exit()
        if step == 1 and scenario == "is_slow":
            time.sleep(3)
        engine.backward(engine(data))
        engine.step()
        print(f"finished step {step}", flush=True)
    with torch.no_grad():
        for _ in range(3 * rank * (scenario == "evaluates_longer")):
            engine(data)
    print("finished", flush=True)
except zero3_ckpt.RankMismatchError as error:
    print(f"RankMismatchError: {error}", flush=True)
