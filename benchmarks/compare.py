"""Stock ZeRO-3, patched ZeRO-3 and FSDP2 side by side on a narrow Llama, on real ranks: GPUs, or else the CPU."""

import argparse
import gc
import os
import socket
import statistics

import deepspeed
import torch
from measure import ENGINES, Run, start_quietly
from workloads import Llama

WARM_UP = 2  # These are also the steps that the self-check covers by default.
OPTIONS = ["late-reduce", "guard", "uneven-ranks", "self-check"]


def plan(arguments: argparse.Namespace):
    size = {"width": arguments.width, "tokens": arguments.tokens}
    shallowest = arguments.depths[0]
    yield Llama(calls=1, lora=False, checkpointing=True, depth=shallowest, **size), ENGINES  # Stock has no leak here.
    for depth in arguments.depths:
        yield Llama(calls=2, lora=True, checkpointing=False, depth=depth, **size), ENGINES
        yield (
            Llama(calls=2, lora=False, checkpointing=True, depth=depth, **size),
            ENGINES + OPTIONS * (depth == shallowest),
        )


def measure(job: Llama, engines: list[str], steps: int) -> dict[str, dict]:
    runs = {name: Run(job, name, torch.float32) for name in engines}
    gc.freeze()
    # The engines take turns, so that a machine that speeds up or slows down does so for all.
    rounds = [{name: run.time_a_step() for name, run in runs.items()} for _ in range(WARM_UP + steps)][WARM_UP:]
    return {
        name: {**run.measure_and_close(), "ms": [1000 * times[name] for times in rounds]} for name, run in runs.items()
    }


def plot(results: dict, path: str) -> None:
    from matplotlib.figure import Figure

    labels = dict.fromkeys(job.label for job in results if job.calls == 2)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, label in zip(figure.subplots(1, len(labels), sharey=True), labels, strict=True):
        jobs = [job for job in results if job.label == label]
        depths = [job.depth for job in jobs]
        for engine, marker in zip(ENGINES, "os^", strict=True):
            axes.plot(depths, [results[job][engine]["peak"] / 2**20 for job in jobs], marker=marker, label=engine)
        axes.set(title=f"Llama, {label}", xlabel="layers", xticks=depths)
    figure.axes[0].set(ylabel="peak allocated in a step (MiB)", ylim=(0, None))
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)


def join_ranks(rank: int, ranks: int) -> None:
    accelerator = deepspeed.get_accelerator()
    is_cpu = accelerator.device_name() == "cpu"
    devices = ranks if is_cpu else accelerator.device_count()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % devices), WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    if devices < ranks:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
    accelerator.set_device(rank % devices)
    start_quietly("gloo" if is_cpu else None)


def spawn(function, ranks: int | None, *arguments: object) -> None:
    """A lone rank gathers nothing, so there are two even on one GPU."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(listener.getsockname()[1]))
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    ranks = ranks or max(2, torch.cuda.device_count())
    torch.multiprocessing.spawn(function, (ranks, *arguments), nprocs=ranks)


def run_rank(rank: int, ranks: int, arguments: argparse.Namespace) -> None:
    join_ranks(rank, ranks)
    results, say = {}, print if rank == 0 else lambda *_, **__: None
    device = deepspeed.get_accelerator().device_name()
    say(f"DeepSpeed {deepspeed.__version__}, torch {torch.__version__}, {ranks} {device} ranks")
    say("| Job | Layers | Engine | Peak MiB | All-gathers | Reductions | Traffic | Step ms (range) |")
    say("|---|--:|---|--:|--:|--:|--:|--:|", flush=True)
    for job, engines in list(plan(arguments))[: arguments.jobs]:
        results[job] = measure(job, engines, arguments.steps)
        for engine, found in results[job].items():
            counts = "{gathers} | {reductions} | {traffic:.1f}".format(**found)
            times = f"{statistics.median(found['ms']):.0f} ({min(found['ms']):.0f} to {max(found['ms']):.0f})"
            say(
                f"| {job.label} | {job.depth} | {engine} | {found['peak'] / 2**20:.1f} | {counts} | {times} |",
                flush=True,
            )
    if rank == 0 and arguments.plot:
        plot(results, arguments.plot)
    torch.distributed.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[8, 24])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=4)
    parser.add_argument("--ranks", type=int, help="more ranks than GPUs will share them")
    parser.add_argument("--steps", type=int, default=9, help="how many steps to time")
    parser.add_argument("--jobs", type=int, help="measure only this many of the jobs")
    parser.add_argument("--plot", help="draw peak memory against depth into this file")
    arguments = parser.parse_args()
    spawn(run_rank, arguments.ranks, arguments)


if __name__ == "__main__":
    main()
