"""Runs stock ZeRO-3, patched ZeRO-3 and FSDP2 side by side: on every GPU, or on two CPU ranks."""

import argparse
import gc
import logging
import os
import socket
import warnings

import deepspeed
import torch
from measure import measure
from workloads import Workload

ENGINES = ["stock", "patched", "fsdp2"]
VARIANTS = ["patched-late-reduce", "patched-guard"]
PLOTTED = {"siamese": "Siamese tower, full fine-tune", "two_branch_lora": "Two branches in one checkpoint, LoRA"}


def plan(depths: list[int], width: int):
    yield Workload("single", depths[0], width), ENGINES
    for pattern in PLOTTED:
        for depth in depths:
            variants = VARIANTS if (pattern, depth) == ("siamese", depths[0]) else []
            yield Workload(pattern, depth, width), ENGINES + variants
    yield Workload("siamese", depths[0], 2 * width, tokens=2 * width), ENGINES + VARIANTS  # compute-bound


def plot(results: dict, depths: list[int], width: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (pattern, title) in zip(figure.subplots(1, 2, sharey=True), PLOTTED.items(), strict=True):
        for engine, marker in zip(ENGINES, "os^", strict=True):
            peaks = [results[Workload(pattern, depth, width)][engine]["peak_mib"] for depth in depths]
            axes.plot(depths, peaks, marker=marker, label=engine)
        axes.set(title=title, xlabel="blocks", xticks=depths)
    figure.axes[0].set(ylabel="peak allocated in a step (MiB)", ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)


def run_rank(rank: int, ranks: int, arguments: argparse.Namespace) -> None:
    accelerator = deepspeed.get_accelerator()
    devices = ranks if accelerator.device_name() == "cpu" else accelerator.device_count()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % devices), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    if devices < ranks:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
    warnings.simplefilter("ignore")
    for name in ("DeepSpeed", "zero3_ckpt"):
        logging.getLogger(name).setLevel(logging.ERROR)
    accelerator.set_device(rank % devices)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo, as FSDP2 has
    deepspeed.init_distributed("gloo" if accelerator.device_name() == "cpu" else None)
    gc.freeze()
    results = {}
    if rank == 0:
        print(
            f"DeepSpeed {deepspeed.__version__}, torch {torch.__version__}, {ranks} {accelerator.device_name()} ranks"
        )
        print("| Pattern | Blocks | Width x tokens | Engine | Peak MiB | Gathered | Reduced | Step ms |")
        print("|---|--:|--:|---|--:|--:|--:|--:|")
    for workload, engines in plan(arguments.depths, arguments.width):
        results[workload] = measure(workload, engines, arguments.steps)
        for engine, found in results[workload].items():
            figures = "{peak_mib:.1f} | {gathered:.2f} | {reduced:.2f} | {ms:.0f}".format(**found)
            if rank == 0:
                shape = f"{workload.depth} | {workload.width} x {workload.tokens}"
                print(f"| {workload.pattern} | {shape} | {engine} | {figures} |", flush=True)
    if rank == 0 and arguments.plot:
        plot(results, arguments.depths, arguments.width, arguments.plot)
    torch.distributed.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[12, 48, 120])
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--ranks", type=int, help="more ranks than GPUs will share them")
    parser.add_argument("--steps", type=int, default=7, help="how many steps to time")
    parser.add_argument("--plot", help="draw peak memory against depth into this file")
    arguments = parser.parse_args()
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]))
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    accelerator = deepspeed.get_accelerator()
    ranks = arguments.ranks or (2 if accelerator.device_name() == "cpu" else accelerator.device_count())
    torch.multiprocessing.spawn(run_rank, (ranks, arguments), nprocs=ranks)


if __name__ == "__main__":
    main()
