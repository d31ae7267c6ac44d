"""Peak memory at real size. One CPU process plays rank 0 of 64 over torch's fake process group.

The bytes and collectives are real, but no data moves, so times and values mean nothing. Stock needs 20 GiB.
"""

import argparse
import gc
import os
import sys

RANKS = 64
os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))

import torch  # noqa: E402
from measure import ENGINES, Run, start_quietly  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402
from workloads import Llama, Wan  # noqa: E402

JOBS = {
    "llama-8b-lora": Llama(calls=2, lora=True, checkpointing=False, depth=32, width=4096, vocabulary=128_256),
    "wan-animate-2-lora": Wan(calls=1, lora=True, checkpointing=True, depth=20, width=5120),
    "llama-2b-full": Llama(calls=2, lora=False, checkpointing=True, depth=32, width=2048, vocabulary=32_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--warm-up", type=int, default=2, help="steps before the measured one, to settle prefetch")
    arguments = parser.parse_args()
    torch.distributed.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    start_quietly("gloo")
    print(
        "| Job | Parameters | Engine | Peak GiB | All-gathers | Reductions | Traffic |\n|---|--:|---|--:|--:|--:|--:|"
    )
    for name in arguments.jobs:
        for engine in arguments.engines:
            run = Run(JOBS[name], engine, torch.bfloat16, is_real_size=True)
            for step in range(arguments.warm_up):
                print(f"{name}, {engine}: step {step + 1} took {run.time_a_step():.0f} s", file=sys.stderr, flush=True)
            found = run.measure_and_close()
            figures = (
                f"{found['peak'] / 2**30:.2f} | {found['gathers']} | {found['reductions']} | {found['traffic']:.1f}"
            )
            print(f"| {name} | {run.elements / 1e9:.1f}B | {engine} | {figures} |", flush=True)
            del run
            gc.collect()


if __name__ == "__main__":
    main()
