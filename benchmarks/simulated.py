"""Predicts a step's time and peak memory on H100s, at real size and real token counts. Nothing runs on a GPU."""

import argparse
import multiprocessing
import os

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", RANK="0", LOCAL_RANK="0", LOCAL_SIZE="8")

import simulated_gpu  # noqa: E402
import torch  # noqa: E402
from measure import ENGINES, Run, start_quietly  # noqa: E402
from workloads import Llama, Wan  # noqa: E402

LLAMA_8B = {"depth": 32, "width": 4096, "vocabulary": 128_256, "checkpointing": True}
JOBS = {
    "llama-8b-lora-twice": Llama(calls=2, lora=True, tokens=2048, **LLAMA_8B),
    "llama-8b-full-twice": Llama(calls=2, lora=False, tokens=2048, **LLAMA_8B),
    "wan-animate-2-lora": Wan(calls=1, lora=True, checkpointing=True, depth=40, width=5120, tokens=8192),
    "llama-8b-full-once": Llama(calls=1, lora=False, tokens=8192, **LLAMA_8B),
}


def predict(name: str, engine: str, ranks: int) -> tuple[float, int]:
    os.environ["WORLD_SIZE"] = str(ranks)
    simulated_gpu.become_rank_0_of(ranks)
    start_quietly("gloo")
    with simulated_gpu.Operators():
        run = Run(JOBS[name], engine, torch.bfloat16, is_real_size=True)
        for _ in range(3):  # The first steps have no prefetch.
            found = simulated_gpu.measure(lambda: (run.differentiate(), run.update()))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--ranks", type=int, nargs="+", choices=simulated_gpu.NETWORKS, default=[8])
    arguments = parser.parse_args()
    print("| Job | Ranks | Engine | Simulated step ms | Simulated peak GiB |\n|---|--:|---|--:|--:|")
    for name in arguments.jobs:
        for ranks in arguments.ranks:
            for engine in arguments.engines:
                with multiprocessing.get_context("fork").Pool(1) as process:  # Each engine changes its process.
                    seconds, peak = process.apply(predict, (name, engine, ranks))
                print(f"| {name} | {ranks} | {engine} | {1000 * seconds:.0f} | {peak / 2**30:.1f} |", flush=True)
