"""The time of `save_checkpoint` and `load_checkpoint` on real ranks, stock and patched in turn."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from compare import join_ranks, spawn

import zero3_ckpt

LAYERS = 20
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000_000},
}


def trained_engine(width: int):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(LAYERS)))
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)[0]
    engine.backward(engine(torch.randn(1, width, device=engine.device)).sum())
    engine.step()
    return engine


def seconds(action: Callable[..., object], *arguments: object) -> float:
    """In a real job, the previous save has long reached the disk."""
    os.sync()
    dist.barrier()
    start = time.perf_counter()
    action(*arguments)
    dist.barrier()
    return time.perf_counter() - start


def run_rank(rank: int, ranks: int, arguments: argparse.Namespace, root: str) -> None:
    join_ranks(rank, ranks)
    say = print if rank == 0 else lambda *_, **__: None
    say(f"DeepSpeed {deepspeed.__version__}, torch {torch.__version__}, {ranks} ranks")
    say("| Weights | Action | Stock | Patched | Ratio |\n|--:|---|--:|--:|--:|", flush=True)
    for millions in arguments.millions:
        width = round((millions * 1e6 / LAYERS) ** 0.5)
        engines = {"stock": trained_engine(width)}
        zero3_ckpt.install()
        engines["patched"] = trained_engine(width)
        zero3_ckpt.uninstall()
        times = defaultdict(lambda: defaultdict(list))
        for repeat in range(arguments.repeats):
            for name in sorted(engines, reverse=bool(repeat % 2)):
                engine, folder = engines[name], Path(root, name)
                times["Save under a new tag"][name].append(seconds(engine.save_checkpoint, folder, "last"))
                times["Save under the same tag"][name].append(seconds(engine.save_checkpoint, folder, "last"))
                times["Load"][name].append(seconds(engine.load_checkpoint, folder))
                if rank == 0:
                    shutil.rmtree(folder)
        for action, found in times.items():
            stock, patched = statistics.median(found["stock"]), statistics.median(found["patched"])
            say(f"| {millions}M | {action} | {stock:.3f} s | {patched:.3f} s | {patched / stock:.2f} |", flush=True)
        for engine in engines.values():
            engine.destroy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[20, 200], help="the models' numbers of weights")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--folder", help="where to write the checkpoints, which should be on a real disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
        spawn(run_rank, arguments.ranks, arguments, root)


if __name__ == "__main__":
    main()
