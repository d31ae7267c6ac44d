"""Four ranks on two nodes, checked against plain data parallelism. Usage: node_job.py SCENARIO [CHECKPOINT_FOLDER]"""

import os
import subprocess
import sys
import time
from unittest import mock

import deepspeed
import torch.distributed as dist

import zero3_ckpt
from tests.support.jobs import PREFETCH, Job, assert_like_plain, weights
from tests.support.nodes import LINK
from tests.support.paths import Paths, contrastive_loss
from zero3_ckpt._channel import network
from zero3_ckpt._uneven.host_group import HostGroup

scenario, *folder = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
rank = dist.get_rank()
network.LONGEST_SILENCE = 25  # A rank that has finished would wait five minutes for those that are gone.
assert dist.get_world_size() == 4 and zero3_ckpt.is_installed()


def even(job):
    engine = job.engine(Paths())
    if scenario == "resume" and not job.is_plain:
        engine.load_checkpoint(folder[0])
    for step in range(getattr(engine, "global_steps", 0), 4):
        path = [rank // 2] if scenario == "diverge" and not job.is_plain else [0, 1, 2, 0]
        engine.backward(engine(job.batch(step), *path).pow(2).mean())
        engine.step()
        if scenario == "cut" and step == 1:
            engine.save_checkpoint(folder[0])
            time.sleep(1)  # The last barrier's packets have to arrive first.
            if rank == 0:
                subprocess.run(["ip", "link", "set", LINK, "down"], check=True)
            time.sleep(1)
    return weights(engine)


def connect_without_gloos_variable():
    others = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    for index, variables in enumerate([{"NCCL_SOCKET_IFNAME": "link"}, {"NCCL_SOCKET_IFNAME": "^docker"}, {}]):
        with mock.patch.dict(os.environ, {**others, **variables}, clear=True):
            group = HostGroup(f"test/{index}", (0, 1, 2, 3), 20)
        assert group.bitwise_or(1 << rank, 4) == 0b1111


try:
    if scenario == "uneven":
        connect_without_gloos_variable()
        assert_like_plain(contrastive_loss, PREFETCH)
    elif scenario == "save":
        from tests.support.savers import SAVERS

        for saver in SAVERS:
            assert_like_plain(saver, tolerance=1e-4)
    elif scenario == "cut":
        Job(False, PREFETCH).run(even)
    else:
        assert_like_plain(even, {**PREFETCH, "zero_hpz_partition_size": 2 if scenario == "hpz" else 1})
    print(f"rank {rank} is right", flush=True)
    dist.barrier()
except zero3_ckpt.RankMismatchError as error:
    print(f"rank {rank} raised RankMismatchError: {error}", flush=True)
    if rank % 2:
        # This rank leaves as after an uncaught error, but the launcher spares the others.
        sys.last_traceback = error.__traceback__
