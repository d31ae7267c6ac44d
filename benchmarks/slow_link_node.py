"""What each node of `slow_link.py` runs. Its arguments are its number, and that script's options as JSON."""

import argparse
import contextlib
import gc
import json
import os
import statistics
import sys
import warnings
from pathlib import Path

import deepspeed
import psutil
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from measure import ENGINES, Run, start_quietly
from slow_link import LINK, NODE_SIZE, RANKS
from workloads import Llama

import zero3_ckpt
from zero3_ckpt.diagnostics._fit.traffic import predict_gathers_and_reductions

WARM_UP = 3
LEARNING_RATE = 0.1  # The updates have to stand clear of the weights' rounding.
MOST_ERROR = 1e-3


def bytes_sent() -> int:
    """The kernel's count for this node's end of the link, once every rank has got here. It includes TCP's headers."""
    dist.barrier()
    count = psutil.net_io_counters(pernic=True)[LINK].bytes_sent
    dist.barrier()
    return count


def cost_of_reductions() -> int:
    """How many times a ring's bytes the backend sends for a reduce-scatter. gloo makes it out of an all-reduce."""
    shard = torch.empty(2**16)
    before = bytes_sent()
    dist.reduce_scatter_tensor(shard, torch.zeros(RANKS * len(shard)))
    return round((bytes_sent() - before) / ((RANKS - 1) * shard.nbytes))


def trained_weights(run: Run) -> torch.Tensor:
    trained = [parameter for parameter in run.model.parameters() if parameter.requires_grad]
    whole = [p.detach().full_tensor() if run.is_fsdp2 else safe_get_full_fp32_param(p) for p in trained]
    return torch.cat([weight.flatten() for weight in whole])


def train(run: Run, steps: range) -> list[float]:
    seconds = []
    for step in steps:
        torch.manual_seed(step * RANKS + dist.get_rank())
        seconds.append(run.time_a_step())
    return seconds


def measure(job: Llama, engine: str, node_size: int, steps: int) -> tuple[dict[str, float], torch.Tensor]:
    """Returns a step's figures, and the trained weights at the end."""
    run = Run(job, engine, torch.float32, node_size=node_size)
    run.optimizer.param_groups[0]["lr"] = LEARNING_RATE
    with zero3_ckpt.watch(run.model) if engine == "patched" else contextlib.nullcontext() as report:
        train(run, range(WARM_UP))
    before = bytes_sent()
    seconds = train(run, range(WARM_UP, WARM_UP + steps))
    figures = {"seconds": statistics.median(seconds), "bytes": (bytes_sent() - before) / steps}
    if report is not None:
        gathers, reductions = predict_gathers_and_reductions(report, run.zero3_settings, RANKS, NODE_SIZE)
        figures["predicted"] = gathers.between_nodes + cost_of_reductions() * reductions.between_nodes
    weights = trained_weights(run)
    run.close()
    return figures, weights


def initial_weights(job: Llama) -> torch.Tensor:
    torch.manual_seed(0)
    model, _ = job.build()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters() if parameter.requires_grad])


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def run_rank(position: int, node: int, options: argparse.Namespace, jobs: dict[str, Llama]) -> None:
    os.environ.update(RANK=str(node * NODE_SIZE + position), LOCAL_RANK=str(position))
    # gloo's threads spin when one preempts another that holds a lock, as happens with more ranks than cores.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    start_quietly("gloo")
    say(f"DeepSpeed {deepspeed.__version__}, torch {torch.__version__}, a link of {options.megabits} Mbit/s")
    say(f"A reduce-scatter sends {cost_of_reductions()} times a ring's bytes.")
    say("| Job | In two levels | Engine | Step s | MB sent | MB predicted | Error of the weights |")
    say("|---|---|---|--:|--:|--:|--:|")
    rows = []
    expected: dict[str, torch.Tensor] = {}  # Each job's weights on the first engine.
    for node_size in (1, NODE_SIZE):  # Once DeepSpeed has made hpZ's group, every later engine uses it.
        for name, job in jobs.items():
            start = initial_weights(job)
            for engine in options.engines or ENGINES:
                figures, weights = measure(job, engine, node_size, options.steps)
                reference = expected.setdefault(name, weights)
                error = float((weights - reference).norm() / (reference - start).norm())
                rows.append({"job": name, "node_size": node_size, "engine": engine, "error": error, **figures})
                predicted = f"{figures['predicted'] / 1e6:.2f}" if "predicted" in figures else ""
                measured = f"{figures['seconds']:.2f} | {figures['bytes'] / 1e6:.2f}"
                levels = "yes" if node_size > 1 else "no"
                say(f"| {name} | {levels} | {engine} | {measured} | {predicted} | {error:.0e} |")
    if options.json and dist.get_rank() == 0:
        Path(options.json).write_text(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()
    if not all(row["error"] <= MOST_ERROR for row in rows):
        sys.exit("The engines did not reach the same weights.")


def main() -> None:
    node = int(sys.argv[1])
    options = argparse.Namespace(**json.loads(sys.argv[2]))
    shape = {"calls": 1, "checkpointing": True, "depth": options.depth, "width": options.width}
    jobs = {name: Llama(lora=name == "lora", **shape) for name in options.jobs}
    warnings.simplefilter("ignore")
    for job in jobs.values():
        job.build()  # The libraries import much on first use, which is quicker before the fork.
    gc.freeze()  # DeepSpeed calls gc.collect() often.
    torch.multiprocessing.start_processes(run_rank, (node, options, jobs), NODE_SIZE, start_method="fork")


if __name__ == "__main__":
    main()
