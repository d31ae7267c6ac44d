"""What ZERO3_CKPT_UNEVEN_RANKS=1 costs on an even job and on an uneven one, by the number of ranks."""

import argparse
import statistics
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from compare import WARM_UP, join_ranks, spawn
from measure import Run
from workloads import Llama

from zero3_ckpt._uneven import connect
from zero3_ckpt._uneven.negotiation import Negotiation


@dataclass(frozen=True)
class LlamaWithSkips(Llama):
    """Each rank skips a layer of its own."""

    def build(self):
        model, units = super().build()
        model.model.layers[dist.get_rank() % self.depth].forward = lambda hidden, *_, **__: hidden
        return model, units


def run_rank(rank: int, ranks: int, steps: int) -> None:
    join_ranks(rank, ranks)
    size = {"calls": 1, "lora": False, "checkpointing": True, "depth": 8, "width": 128}
    runs = {
        "even, option off": Run(Llama(**size), "patched", torch.float32),
        "even": Run(Llama(**size), "uneven-ranks", torch.float32),
        "uneven": Run(LlamaWithSkips(**size), "uneven-ranks", torch.float32),
    }

    def without_barriers(name: str):
        """With the option on in this process, the engine without it would stop at barriers too."""
        return connect._negotiations[tuple(range(ranks))].lockstep() if "off" in name else nullcontext()

    def timed(name: str) -> float:
        with without_barriers(name):
            return runs[name].time_a_step()

    rounds = [{name: timed(name) for name in runs} for _ in range(WARM_UP + steps)][WARM_UP:]
    for name, run in runs.items():
        with (
            mock.patch.object(Negotiation, "_round", autospec=True, side_effect=Negotiation._round) as exchanges,
            without_barriers(name),
        ):
            found = run.measure_and_close()
        ms = [1000 * times[name] for times in rounds]
        counts = f"{exchanges.call_count} | {found['gathers']} | {found['traffic']:.1f} | {found['peak'] / 2**20:.1f}"
        if rank == 0:
            print(
                f"| {ranks} | {name} | {counts} | {statistics.median(ms):.0f} ({min(ms):.0f} to {max(ms):.0f}) |",
                flush=True,
            )
    dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--steps", type=int, default=15)
    arguments = parser.parse_args()
    print("| Ranks | Job | Exchanges | All-gathers | Traffic | Peak MiB | Step ms (range) |")
    print("|--:|---|--:|--:|--:|--:|--:|", flush=True)
    for count in arguments.ranks:
        spawn(run_rank, count, arguments.steps)
