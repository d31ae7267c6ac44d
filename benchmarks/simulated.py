"""Predicts a step's time and peak memory on H100s, at real size and real token counts. Nothing runs on a GPU."""

import argparse
import multiprocessing
import os
from collections.abc import Callable
from typing import Any, TypeVar

os.environ.update(
    DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", RANK="0", LOCAL_RANK="0", LOCAL_SIZE="8", HF_HUB_OFFLINE="1"
)

import simulated_gpu  # noqa: E402
import torch  # noqa: E402
from measure import ENGINES, Run, start_quietly  # noqa: E402
from workloads import Llama, Wan  # noqa: E402

T = TypeVar("T")
LLAMA_8B = {"depth": 32, "width": 4096, "vocabulary": 128_256, "checkpointing": True}
JOBS = {
    "llama-8b-lora-twice": Llama(calls=2, lora=True, tokens=2048, **LLAMA_8B),
    "llama-8b-full-twice": Llama(calls=2, lora=False, tokens=2048, **LLAMA_8B),
    "wan-animate-2-lora": Wan(calls=1, lora=True, checkpointing=True, depth=40, width=5120, tokens=8192),
    "llama-8b-full-once": Llama(calls=1, lora=False, tokens=8192, **LLAMA_8B),
}
ALL_ENGINES = [*ENGINES, "tuned-fsdp2"]
_STEPS_TO_WARM_UP = 3  # The first step has no plan, and the second starts with an empty cache.


def warmed_up(name: str, engine: str, **options: Any) -> Run:
    """Call this under `simulated_gpu.Operators`. The options are those of `Run`."""
    run = Run(JOBS[name], engine, torch.bfloat16, is_real_size=True, **options)
    for parameter in run.model.parameters():  # They came from the meta device, so no operator has counted them.
        simulated_gpu.Memory.note(getattr(parameter, "_local_tensor", parameter).untyped_storage())
    simulated_gpu.Memory.peak = simulated_gpu.Memory.in_use  # A real job is built in shards, and this one whole.
    for _ in range(_STEPS_TO_WARM_UP):
        run.step()
    return run


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """The simulator and each engine change their process."""
    with multiprocessing.get_context("fork").Pool(1) as process:
        return process.apply(function, arguments)


def predict(
    name: str, engine: str, network: simulated_gpu.Network, limit: int | None, device_gib: float
) -> tuple[float, int]:
    simulated_gpu.become_rank_of(network, int(device_gib * 2**30))
    start_quietly("gloo")
    with simulated_gpu.Operators():
        return simulated_gpu.measure(warmed_up(name, engine, limit=limit).step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--engines", nargs="+", choices=ALL_ENGINES, default=ALL_ENGINES)
    parser.add_argument("--network", choices=simulated_gpu.NETWORKS, default="infiniband-64")
    parser.add_argument("--limit", type=lambda text: int(float(text)), help="ZeRO-3's two limits, in place of 1e9")
    parser.add_argument("--device", type=float, default=80, metavar="GIB", help="the device's memory")
    arguments = parser.parse_args()
    network = simulated_gpu.NETWORKS[arguments.network]
    print("| Job | Engine | Simulated step ms | Simulated peak GiB |\n|---|---|--:|--:|")
    for name in arguments.jobs:
        for engine in arguments.engines:
            seconds, peak = in_new_process(predict, name, engine, network, arguments.limit, arguments.device)
            print(f"| {name} | {engine} | {1000 * seconds:.0f} | {peak / 2**30:.1f} |", flush=True)
