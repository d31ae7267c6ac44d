"""ZeRO-3 engines in local Ray actors, as OpenRLHF has them: ZERO3_CKPT_AUTO=1 python examples/ray_actors.py

Nothing here mentions the patch. Ray's workers inherit the variable.
"""

import os

import ray

RANKS = 2


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self, rank: int) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))
        import deepspeed
        import torch
        from ranks import default_config, join_ranks

        join_ranks()
        torch.manual_seed(0)
        tower = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
        optimizer = torch.optim.AdamW(tower.parameters(), lr=0.01)
        self.engine, *_ = deepspeed.initialize(model=tower, optimizer=optimizer, config=default_config())
        self.pairs = torch.randn(RANKS, 2, 4, 16)[rank].to(self.engine.device, next(tower.parameters()).dtype)

    def step(self) -> float:
        loss = (self.engine(self.pairs[0]) - self.engine(self.pairs[1])).pow(2).mean()
        self.engine.backward(loss)
        self.engine.step()
        return loss.item()


ray.init(include_dashboard=False)
meeting_place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": os.environ.get("MASTER_PORT", "29500")}
gpus_each = int(ray.cluster_resources().get("GPU", 0) >= RANKS)
workers = [
    Worker.options(num_gpus=gpus_each, runtime_env={"env_vars": meeting_place}).remote(rank) for rank in range(RANKS)
]
for step in range(3):
    print(f"step {step}: loss {ray.get([worker.step.remote() for worker in workers])[0]:.5f}", flush=True)
