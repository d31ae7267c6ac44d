"""The private names that only the diagnostics use. They work on stock and patched engines alike."""

from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from torch import nn

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._internals import buckets, zero
from zero3_ckpt._internals.shards import Parameter, Shards, StandIn
from zero3_ckpt._internals.trace import PRIVATE, Blank
from zero3_ckpt._wrapping import wrap


def require_zero3(engine: Any, caller: str) -> zero.Offload:
    if not isinstance(engine, DeepSpeedEngine):
        got = type(engine).__name__
        hint = "the first item that deepspeed.initialize returns, or trainer.model_wrapped once training has begun"
        raise Zero3CkptError(f"{caller} needs a ZeRO-3 engine and got an object of type {got}. Pass {hint}.")
    offload = zero.offload_of(engine)
    if offload is None:
        raise Zero3CkptError(
            f"{caller} needs a ZeRO-3 engine and got one at ZeRO stage {int(engine.zero_optimization_stage())}. "
            'Set "zero_optimization": {"stage": 3} in its config.'
        )
    return offload


def patch_of(engine: zero.Engine) -> Any:
    return vars(engine).get("_zero3_ckpt")


def settings(engine: zero.Engine) -> dict[str, int]:
    return {
        "stage3_max_reuse_distance": int(engine.zero_max_reuse_distance()),
        "stage3_max_live_parameters": int(engine.zero_max_live_parameters()),
        "stage3_prefetch_bucket_size": int(engine.zero_prefetch_bucket_size()),
        "stage3_param_persistence_threshold": int(engine.zero_param_persistence_threshold()),
    }


def fetched_with(module: nn.Module) -> list[Parameter]:
    """Empty for a module that ZeRO-3 does not hook, such as a leaf module's child."""
    return Shards.parameters_of(module) if "ds_id" in vars(module) else []


def is_borrowed(parameter: Parameter) -> bool:
    return any(isinstance(getattr(holder, "unit", None), StandIn) for holder in parameter.ds_active_sub_modules)


def prefetched(offload: zero.Offload) -> Any:
    return getattr(offload.get_param_coordinator(), PRIVATE + "inflight_param_registry")


def leave_tensors_on_the_gpu() -> None:
    """Stock 0.20.3 loses every reduction that it moves to the CPU for gloo, which would hide its other faults."""
    if get_accelerator().device_name() == "cuda":  # Apple's GPUs cannot do without it
        vars(import_module("deepspeed.comm.torch"))["_needs_cpu_staging"] = lambda *_: False


def rendezvous_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def before_collectives(undo: ExitStack, engine: zero.Engine, announce: Callable[[str, list[Any]], None]) -> None:
    """Calls `announce(action, modules or parameters)` before ZeRO-3 communicates."""
    offload, optimizer = require_zero3(engine, "check_ranks"), zero.optimizer_of(engine)

    def before(target: Any, method: str, action: str, subjects: Callable[..., list[Any]] | None = None) -> None:
        def announced(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            found = subjects(*args, **kwargs) if subjects else []
            if found or not subjects:
                announce(action, found)
            return original(*args, **kwargs)

        wrap(undo, target, method, announced)

    def fetched(unit: Any) -> list[Any]:
        if isinstance(unit, Blank):
            return [] if unit.stands_for is None else [unit.stands_for]
        return Shards.parameters_of(unit) if isinstance(unit, StandIn) else [unit]

    def missing(owner: Parameter) -> Callable[..., list[Parameter]]:
        return lambda param_list=None, *_, **__: [p for p in param_list or [owner] if not Shards.is_gathered(p)]

    def bucketed(*_: Any, **__: Any) -> list[Parameter]:
        found = [parameter for bucket in buckets.contents(optimizer) for parameter in bucket]
        return sorted(found, key=lambda p: p.ds_id) if engine.zero_reduce_scatter() else found

    before(offload.get_param_coordinator(), "reset_step", "call the model")
    before(offload.get_param_coordinator(), "trace_prologue", "gather", fetched)
    for parameter in filter(zero.is_sharded, offload.module.parameters()):
        before(parameter, "all_gather", "gather", missing(parameter))
    if optimizer is not None:
        flush = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
        before(optimizer, flush, "reduce the gradients of", bucketed)
        before(optimizer, "step", "take an optimizer step")


def when_destroyed(undo: ExitStack, offload: zero.Offload) -> None:
    """Closes `undo` with the engine, so that nothing here keeps it alive."""

    def destroy(original: Callable[[], None]) -> None:
        undo.close()
        original()

    wrap(undo, offload, "destroy", destroy)
