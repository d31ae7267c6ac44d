"""Restores what a checkpoint keeps whole on each rank: buffers, the schedule, counters and the client's state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from zero3_ckpt._checkpoints import record
from zero3_ckpt._compat import engines, module_tree
from zero3_ckpt._core import readback

# The entries of a scheduler's state dict, torch's or DeepSpeed's, that have a value for each parameter group.
_PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
# These are the engine's own entries of a model file, which are not handed back as the client's state.
_PROGRESS = (
    "skipped_steps",
    "global_steps",
    "dp_world_size",
    "mp_world_size",
    "data_sampler",
    "random_ltd",
    "sparse_tensor_module_names",
)


@contextmanager
def buffers_restored_on_error(module: nn.Module) -> Iterator[None]:
    """`load_state_dict` copies every buffer that fits before it raises for a key that does not."""
    saved = [
        (buffer, readback.to_host(buffer.detach(), copy=True))
        for child in module_tree.modules(module)
        for name, buffer in child._buffers.items()
        if buffer is not None and name not in child._non_persistent_buffers_set and not buffer.is_meta
    ]
    try:
        yield
    except Exception:
        with torch.no_grad():
            for buffer, value in saved:
                buffer.resize_(value.shape).copy_(value)  # A module may have resized it to fit the checkpoint.
        raise


def copy_out(model_states: dict[str, Any]) -> dict[str, Any]:
    """A copy that no longer depends on the mapped file. It leaves out the saved rank's shards of frozen weights."""
    return copy.deepcopy(model_states | {"frozen_param_fragments": None, record.KEY: None})


def reorder_schedule(schedule: dict[str, Any], group_order: list[int]) -> None:
    """Makes a scheduler's state follow parameter groups that are in another order than the saved ones."""
    for key in _PER_GROUP:
        if isinstance(schedule.get(key), list):
            schedule[key] = [schedule[key][index] for index in group_order]
    for inner in schedule.get("_schedulers", ()):
        reorder_schedule(inner, group_order)


def restore_progress(engine: engines.Engine, model_states: dict[str, Any], loads_schedule: bool) -> None:
    if loads_schedule and engine.lr_scheduler is not None:
        engine.lr_scheduler.load_state_dict(model_states["lr_scheduler"])
    if engine.random_ltd_enabled() and model_states.get("random_ltd"):
        engine.random_ltd_scheduler.load_state_dict(model_states["random_ltd"])
    if engine.training_dataloader is not None and engine.curriculum_learning_enabled():
        engine.training_dataloader.data_sampler.load_state_dict(model_states["data_sampler"])
    engine.global_steps = model_states["global_steps"]
    engine.global_samples = model_states["global_samples"]
    engine.skipped_steps = model_states["skipped_steps"]
    engine.loaded_checkpoint_mp_world_size = model_states["mp_world_size"]


def client_state(
    model_states: dict[str, Any], is_module_only: bool, loads_schedule: bool, loads_optimizer: bool
) -> dict[str, Any]:
    """Like DeepSpeed, this returns every entry that the load has not used up."""
    used = {"module"}
    if not is_module_only:
        used.update(_PROGRESS)
    if loads_schedule:
        used.add("lr_scheduler")
    if loads_optimizer:
        used.add("optimizer")
    return {key: value for key, value in model_states.items() if key not in used}
