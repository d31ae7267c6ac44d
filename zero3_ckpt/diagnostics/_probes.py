"""The private names that only the diagnostics use. They work on stock and patched engines alike."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from torch import nn

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.patches import REDUCE_BUCKET, Patch
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._lifetime.records import Region
from zero3_ckpt._weights import AVAILABLE, NOT_AVAILABLE, RECORD, is_sharded, weight_of
from zero3_ckpt._wrapping import wrap

Parameter = Any  # An nn.Parameter with DeepSpeed's attributes.


def require_zero3(engine: Any, caller: str) -> engines.Offload:
    if not isinstance(engine, DeepSpeedEngine):
        got = type(engine).__name__
        hint = "the first item that deepspeed.initialize returns, or trainer.model_wrapped once training has begun"
        raise Zero3CkptError(f"{caller} needs a ZeRO-3 engine and got an object of type {got}. Pass {hint}.")
    offload = engines.offload_of(engine)
    if offload is None:
        raise Zero3CkptError(
            f"{caller} needs a ZeRO-3 engine and got one at ZeRO stage {int(engine.zero_optimization_stage())}. "
            'Set "zero_optimization": {"stage": 3} in its config.'
        )
    return offload


def patch_of(engine: engines.Engine) -> Any:
    return vars(engine).get("_zero3_ckpt")


def settings(engine: engines.Engine) -> dict[str, int]:
    return {
        "stage3_max_reuse_distance": int(engine.zero_max_reuse_distance()),
        "stage3_max_live_parameters": int(engine.zero_max_live_parameters()),
        "stage3_prefetch_bucket_size": int(engine.zero_prefetch_bucket_size()),
        "stage3_param_persistence_threshold": int(engine.zero_param_persistence_threshold()),
    }


def blocks_of(engine: engines.Engine) -> Collection[nn.Module]:
    patch = patch_of(engine)
    return () if patch is None else patch.runtime.units.blocks


def fetched_with(module: Any, blocks: Collection[nn.Module] = ()) -> list[Parameter]:
    """Empty for a module that ZeRO-3 does not hook, such as a leaf module's child."""
    if "ds_id" not in vars(module):
        return []
    own = module.parameters() if module in blocks or vars(module).get("_z3_leaf") else module._parameters.values()
    return [p for p in own if p is not None] + list(module._external_params.values())


def is_held_for_no_module(parameter: Parameter) -> bool:
    """The patch also holds weights for a whole checkpointed region, for a single node, and for the tail of a call."""
    items = [holder.item for holder in parameter.ds_active_sub_modules if hasattr(holder, "item")]
    return is_held_by_a_tail(parameter) or any(isinstance(item, Region) or item.module is None for item in items)


def is_held_by_a_tail(parameter: Parameter) -> bool:
    return any(getattr(getattr(holder, "item", holder), "is_tail", False) for holder in parameter.ds_active_sub_modules)


def is_gathered(parameter: Parameter) -> bool:
    """This includes a weight that is in flight, or that the patch keeps out of sight between calls."""
    return parameter.ds_status is not NOT_AVAILABLE or _cached(parameter) is not None


def is_its_own_shard(parameter: Parameter) -> bool:
    """A lone rank gathers without copying."""
    cached = _cached(parameter)
    return bool((parameter if cached is None else cached).data_ptr() == parameter.ds_tensor.data_ptr())


def _cached(parameter: Parameter) -> torch.Tensor | None:
    weight = vars(parameter).get(RECORD)
    return None if weight is None else weight.cached


def without_cpu_staging() -> AbstractContextManager[Any]:
    """Stock 0.20.3 and 0.20.4 lose every reduction that they move to the CPU for gloo, which hides other faults."""
    if get_accelerator().device_name() != "cuda":  # Apple's GPUs cannot do without it.
        return nullcontext()
    return mock.patch.object(import_module("deepspeed.comm.torch"), "_needs_cpu_staging", lambda *_: False, create=True)


def before_collectives(undo: ExitStack, engine: engines.Engine, announce: Callable[[str, list[Any]], None]) -> None:
    """Calls `announce(action, modules or parameters)` before ZeRO-3 communicates."""
    offload, optimizer = require_zero3(engine, "check_ranks"), engines.optimizer_of(engine)

    def before(target: Any, method: str, action: str, subjects: Callable[..., list[Any]] | None = None) -> None:
        def announced(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            found = subjects(*args, **kwargs) if subjects else []
            if found or not subjects:
                announce(action, found)
            return original(*args, **kwargs)

        wrap(undo, target, method, announced)

    def missing(owner: Parameter) -> Callable[..., list[Parameter]]:
        return lambda param_list=None, *_, **__: [p for p in param_list or [owner] if p.ds_status is NOT_AVAILABLE]

    def bucketed(*args: Any, **kwargs: Any) -> list[Parameter]:
        assert optimizer is not None
        if hasattr(optimizer, "ipg_buckets"):
            found = optimizer.ipg_buckets[args[0] if args else kwargs["communication_data_type"]].params
        else:
            found = optimizer.params_in_ipg_bucket
        return sorted(found, key=lambda p: p.ds_id) if engine.zero_reduce_scatter() else found

    @torch.compiler.disable
    def announce_call(module: nn.Module, args: Any) -> None:
        # Recomputation may differ between ranks without harm, and so may generation with ZeRO's hooks off.
        last = offload.forward_hooks[-1:]  # The root gets its hooks last.
        if last and last[0].id in _torch.forward_hooks(offload.module)[1] and not _torch.in_backward():
            announce("gather", [module])

    if (patch := patch_of(engine)) is None:
        before(offload.get_param_coordinator(), "reset_step", "call the model")
        before(offload.get_param_coordinator(), "trace_prologue", "gather", lambda module: [module])
    else:
        before(patch.runtime.gatherer, "start", "gather", _parameters_of)
        # Ranks may differ inside a block.
        blocks = blocks_of(engine)
        parts = {part for block in blocks for part in block.modules() if part is not block}
        for module in (m for m in offload.module.modules() if m not in parts and fetched_with(m, blocks)):
            undo.enter_context(module.register_forward_pre_hook(announce_call, prepend=True))
    for parameter in filter(is_sharded, offload.module.parameters()):
        before(parameter, "all_gather", "gather", missing(parameter))
    if optimizer is not None:
        if patch is None:
            before(optimizer, REDUCE_BUCKET, "reduce the gradients of", bucketed)
        else:
            before(patch.runtime.step, "reduce", "reduce the gradients of", _parameters_of)
        before(optimizer, "step", "take an optimizer step")


def _parameters_of(weights: list[Any]) -> list[Parameter]:
    return [weight.parameter for weight in weights]


def on_gradient_delivered(undo: ExitStack, engine: engines.Engine, note: Callable[[Parameter], None]) -> None:
    """Calls `note` as each gradient leaves autograd's hands."""

    def reduce(original: Callable[[Parameter], None], parameter: Parameter) -> None:
        note(parameter)
        original(parameter)

    def closed(original: Callable[..., None], weights: Any, due: Any) -> None:
        for weight in due:
            note(weight.parameter)
        original(weights, due)

    if (patch := patch_of(engine)) is None:
        wrap(undo, engine.optimizer, Patch.REDUCE.method, reduce)
    else:
        wrap(undo, patch.runtime.step._reductions, "closed", closed)


def has_full_gradient(engine: engines.Engine, parameter: Parameter) -> bool:
    patch = patch_of(engine)
    step = None if patch is None else patch.runtime.step  # An engine without an optimizer has no step.
    return parameter.grad is not None or (step is not None and weight_of(parameter) in step.reducer.shares)


def when_destroyed(undo: ExitStack, offload: engines.Offload) -> None:
    """Closes `undo` with the engine, so that nothing here keeps it alive."""

    def destroy(original: Callable[[], None]) -> None:
        undo.close()
        original()

    wrap(undo, offload, "destroy", destroy)


def gradient_buffers(optimizer: engines.Optimizer) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The buffers for the gradients' shards, and the reduce buckets."""
    shards = getattr(optimizer, "grad_partitions_flat_buffers", {None: optimizer.grad_partitions_flat_buffer})
    buckets = [bucket.buffer for bucket in getattr(optimizer, "ipg_buckets", {}).values()]
    buckets.append(getattr(optimizer, "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer", None))
    return list(shards.values()), [bucket for bucket in buckets if bucket is not None]


def still_in_a_gather_buffer(engine: engines.Engine) -> list[Parameter]:
    """Stock keeps a prefetch's buffer, beside the copies, until each of its parameters has been asked for."""
    handles = set(engine.module.ds_inflight_param_registry.values())
    handles = {inner for handle in handles for inner in getattr(handle, "handles", [handle])}
    return [p for handle in handles for p in getattr(handle, "params", ()) if p.ds_status is AVAILABLE]
