"""What the example scripts need to start under any launcher, with or without GPUs."""

import os
from pathlib import Path

import deepspeed

CONFIGS = Path(__file__).resolve().parent.parent / "ds_configs"


def on_cpu() -> bool:
    return deepspeed.get_accelerator().device_name() == "cpu"


def default_config() -> str:
    gpu = "bf16" if deepspeed.get_accelerator().is_bf16_supported() else "fp16"
    return str(CONFIGS / f"zero3_{'cpu_ranks' if on_cpu() else gpu}.json")


def join_ranks() -> None:
    if on_cpu():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # plain gloo needs no compiler
    if "RANK" not in os.environ:  # under mpiexec
        address = os.environ.get("MASTER_ADDR")
        deepspeed.comm.mpi_discovery(int(os.environ.get("MASTER_PORT", 29500)), verbose=False)
        if address:
            os.environ["MASTER_ADDR"] = address  # discovery replaces it with the host's outside address
    deepspeed.init_distributed("gloo" if on_cpu() else None)
