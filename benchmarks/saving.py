"""The time and the memory that rank 0 takes to save a model or an adapter by itself, beside `save_16bit_model`."""

import argparse
import ctypes
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import deepspeed
import peft
import torch
import torch.distributed as dist
import transformers
from compare import join_ranks, spawn

import zero3_ckpt

MIB = 2**20
_M_MMAP_THRESHOLD = -3


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(save: Callable[[str], object]) -> tuple[float, int, int | None]:
    """Returns the seconds, and this rank's peaks on its host and on its device, above what it had before."""
    accelerator = deepspeed.get_accelerator()
    has_device = accelerator.device_name() != "cpu"
    with tempfile.TemporaryDirectory() as folder:
        dist.barrier()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak of the resident size.
        accelerator.reset_peak_memory_stats()
        host_before = resident("VmRSS")
        device_before = accelerator.memory_allocated()
        start = time.perf_counter()
        save(folder)
        dist.barrier()
        seconds = time.perf_counter() - start
    on_device = accelerator.max_memory_allocated() - device_before if has_device else None
    return seconds, resident("VmHWM") - host_before, on_device


def make_engine(arguments: argparse.Namespace, has_adapter: bool) -> deepspeed.DeepSpeedEngine:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 10**6,
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }
    width = arguments.width
    shape = transformers.LlamaConfig(
        vocab_size=4096, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=arguments.depth
    )
    model = transformers.LlamaForCausalLM(shape)
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def ways_to_save(engine: deepspeed.DeepSpeedEngine, has_adapter: bool) -> dict[str, Callable[[str], object]]:
    model = engine.module

    def on_rank_zero(save: Callable[[str], object]) -> Callable[[str], object]:
        return lambda folder: save(folder) if dist.get_rank() == 0 else None

    ways = {
        "`save_16bit_model`": lambda folder: engine.save_16bit_model(folder, exclude_frozen_parameters=has_adapter),
        "`save_pretrained` on rank 0": on_rank_zero(model.save_pretrained),
    }
    if not has_adapter:
        ways["`save_pretrained` on all ranks"] = model.save_pretrained
        ways["`torch.save` on rank 0"] = on_rank_zero(lambda folder: torch.save(model.state_dict(), f"{folder}/model"))
    return ways


def run_rank(rank: int, ranks: int, arguments: argparse.Namespace) -> None:
    # Otherwise malloc keeps freed blocks, and a later save would seem to need no memory.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
    join_ranks(rank, ranks)
    zero3_ckpt.install()
    transformers.logging.disable_progress_bar()
    for has_adapter in (False, True):
        engine = make_engine(arguments, has_adapter)
        size = sum(parameter.nbytes for parameter in engine.module.parameters() if parameter.requires_grad)
        saved = f"{'Adapter' if has_adapter else 'Model'}, {size / MIB:.1f} MiB"
        for name, save in ways_to_save(engine, has_adapter).items():
            first, *later = [measure(save) for _ in range(1 + arguments.repeats)]
            peaks = [None] * ranks
            dist.all_gather_object(peaks, later[-1][1:])
            hosts = " / ".join(f"{host / MIB:.0f}" for host, _ in peaks)
            devices = " / ".join("-" if device is None else f"{device / MIB:.0f}" for _, device in peaks)
            median = statistics.median(seconds for seconds, *_ in later)
            if rank == 0:
                print(f"| {saved} | {name} | {first[0]:.2f} | {median:.2f} | {hosts} | {devices} |", flush=True)
        engine.destroy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--depth", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print("| Saved | By | First time, s | Later, s | Host MiB, by rank | Device MiB, by rank |")
    print("|---|---|--:|--:|--:|--:|", flush=True)
    spawn(run_rank, arguments.ranks, arguments)
