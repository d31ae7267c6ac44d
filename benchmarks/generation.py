"""What each generated token gathers, when generation and training take turns: stock, patched and FSDP2."""

import argparse
import statistics
import time

import torch
from compare import WARM_UP, join_ranks, spawn
from measure import ENGINES, Collectives, Run
from workloads import Llama

JOB, TOKENS = Llama(calls=1, lora=True, checkpointing=False, depth=16, width=128), 32
ROUNDS = 3


def generate(run: Run) -> None:
    torch.nn.functional.linear, prompt = run.linear, torch.ones(1, 4, dtype=torch.long, device=run.device)
    getattr(run.model, "module", run.model).generate(
        prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, use_cache=True
    )


def run_rank(rank: int, ranks: int) -> None:
    join_ranks(rank, ranks)
    size = sum(parameter.numel() for parameter in JOB.build()[0].parameters())
    if rank == 0:
        print(f"The model has {4 * size / 2**20:.1f} MiB.")
        print("| Limits | Engine | MiB gathered per token | Peak MiB | ms per token |")
        print("|---|---|--:|--:|--:|")
    for label, limit in [("The model fits", size), ("Half of it fits", size // 2)]:
        for engine in ENGINES:
            run = Run(JOB, engine, torch.float32, limit=limit)
            times = []
            for _ in range(WARM_UP + ROUNDS):
                started = time.perf_counter()
                generate(run)
                times.append(time.perf_counter() - started)
                run.time_a_step()
            seconds = statistics.median(times[WARM_UP:])
            with Collectives() as seen:
                peak = run.peak_bytes(lambda run=run: generate(run))
            run.time_a_step()
            peak += run.free_kept_weights()
            run.close()
            if rank == 0:
                figures = (
                    f"{4 * seen.elements / TOKENS / 2**20:.2f} | {peak / 2**20:.1f} | {1000 * seconds / TOKENS:.0f}"
                )
                print(f"| {label} | {engine} | {figures} |", flush=True)
    torch.distributed.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int)
    spawn(run_rank, parser.parse_args().ranks)
