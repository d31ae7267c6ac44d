"""What one rank reads, holds and waits for when it resumes on another number of ranks. It needs Linux.

One process stands in for a rank, on torch's fake backend, so the few small collectives of a load cost nothing here.
The model is float32 and trained with Adam, so a rank's share of the checkpoint is 12 bytes for each of its weights.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import re
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")

import deepspeed  # noqa: E402
import psutil  # noqa: E402
import torch  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

import zero3_ckpt  # noqa: E402

LAYERS = 20
TAG = "saved"
MIB = 2**20
CONFIG = {
    "train_micro_batch_size_per_gpu": 1,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 0},
}


def make_engine(width: int, rank: int, ranks: int):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_SIZE="1")
    warnings.simplefilter("ignore")
    for name in ("DeepSpeed", "zero3_ckpt"):
        logging.getLogger(name).setLevel(logging.ERROR)
    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    deepspeed.init_distributed("gloo")
    model = torch.nn.Sequential(*(torch.nn.utils.skip_init(torch.nn.Linear, width, width) for _ in range(LAYERS)))
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=CONFIG)[0]


def numbered_shards(engine, rank: int) -> torch.Tensor:
    """A rank's flat tensor, if each element of a parameter is its own position, counted from 1."""
    shards = []
    for parameter in engine.module.parameters():
        size = parameter.ds_tensor.numel()
        positions = torch.arange(rank * size, (rank + 1) * size) + 1
        shards.append(positions.where(positions <= parameter.ds_numel, 0).float())
    return torch.cat(shards)


def write(folder: Path, width: int, ranks: int) -> None:
    """One stock engine saves each rank's values in turn. All ranks' files have the same layout."""
    engine = make_engine(width, 0, ranks)
    (master,) = engine.optimizer.fp32_partitioned_groups_flat
    for rank in reversed(range(ranks)):
        values = numbered_shards(engine, rank)
        master.data.copy_(values)
        state = {"step": torch.tensor(1.0), "exp_avg": -values, "exp_avg_sq": 2 * values}
        engine.optimizer.optimizer.state[master] = state
        engine.save_checkpoint(folder, TAG)
        for path in (folder / TAG).glob("zero_pp_rank_0_*"):
            path.rename(path.with_name(path.name.replace("pp_rank_0_", f"pp_rank_{rank}_")))


def drop_from_page_cache(folder: Path) -> None:
    for path in (folder / TAG).iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_resident_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def load(folder: Path, width: int, rank: int, ranks: int) -> dict[str, float]:
    zero3_ckpt.install()
    engine = make_engine(width, rank, ranks)
    drop_from_page_cache(folder)
    gc.collect()
    process = psutil.Process()
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    resident = peak_resident_bytes()
    read = process.io_counters().read_bytes
    with mock.patch.object(torch, "load", wraps=torch.load) as opened:
        start = time.perf_counter()
        engine.load_checkpoint(folder)
        seconds = time.perf_counter() - start
    (master,) = engine.optimizer.fp32_partitioned_groups_flat
    found = {
        "share": 3 * master.nbytes / MIB,
        "files": len({call.args[0] for call in opened.call_args_list}),
        "read": (process.io_counters().read_bytes - read) / MIB,
        "peak": (peak_resident_bytes() - resident) / MIB,
        "seconds": seconds,
    }
    expected = numbered_shards(engine, rank)
    state = engine.optimizer.optimizer.state[master]
    assert master.equal(expected) and state["exp_avg"].equal(-expected) and state["exp_avg_sq"].equal(2 * expected)
    return found


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, nargs="+", default=[20, 200], help="the models' numbers of weights")
    parser.add_argument("--ranks", nargs="+", default=["8:3", "64:48"], metavar="SAVED:NEW")
    parser.add_argument("--folder", help="where to write the checkpoints, which should be on a real disk")
    arguments = parser.parse_args()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    print("Each figure is the largest among the first, the middle and the last rank.\n")
    print("| Weights | Ranks | Checkpoint MiB | Share MiB | Files opened | Read MiB | Added peak MiB | Seconds |")
    print("|--:|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    for millions in arguments.millions:
        width = round((millions * 1e6 / LAYERS) ** 0.5)
        for pair in arguments.ranks:
            saved_ranks, ranks = map(int, pair.split(":"))
            with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
                folder = Path(name)
                in_new_process(write, folder, width, saved_ranks)
                size = sum(path.stat().st_size for path in (folder / TAG).iterdir()) / MIB
                runs = [in_new_process(load, folder, width, rank, ranks) for rank in (0, ranks // 2, ranks - 1)]
            worst = {key: max(run[key] for run in runs) for key in runs[0]}
            figures = "{share:.0f} | {files} | {read:.0f} | {peak:.0f} | {seconds:.2f}".format(**worst)
            print(f"| {millions}M | {saved_ranks} to {ranks} | {size:.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
