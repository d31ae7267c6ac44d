"""The private names that only the diagnostics use. They work on stock and patched engines alike."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.accelerator import get_accelerator
from torch import UntypedStorage, nn

from zero3_ckpt._compat import engines, module_tree, torch_internals
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.observers import Observer
from zero3_ckpt._core.param import AVAILABLE, NOT_AVAILABLE, RECORD, ShardedParam, is_sharded, weight_of
from zero3_ckpt._engine.patched import PatchedEngine
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._patches import patch, patch_item

Announce = Callable[[str, list[Any]], None]  # It gets what is about to happen, and to which modules or parameters.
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


def settings(engine: engines.Engine) -> dict[str, int]:
    return {
        "stage3_max_reuse_distance": int(engine.zero_max_reuse_distance()),
        "stage3_max_live_parameters": int(engine.zero_max_live_parameters()),
        "stage3_prefetch_bucket_size": int(engine.zero_prefetch_bucket_size()),
        "stage3_param_persistence_threshold": int(engine.zero_param_persistence_threshold()),
    }


def blocks_of(engine: engines.Engine) -> Collection[nn.Module]:
    patched = PatchedEngine.of(engine)
    return () if patched is None else patched.state.groups.blocks


def fetched_with(module: Any, blocks: Collection[nn.Module] = ()) -> list[Parameter]:
    """Empty for a module that ZeRO-3 does not hook, such as a leaf module's child."""
    if "ds_id" not in vars(module):
        return []
    has_parts = module in blocks or vars(module).get("_z3_leaf")
    own = module_tree.parameters(module) if has_parts else module_tree.own_parameters(module)
    return [*own, *module._external_params.values()]


def is_gathered(parameter: Parameter) -> bool:
    """This includes a weight that is in flight, or that the patch keeps out of sight between calls."""
    return parameter.ds_status is not NOT_AVAILABLE or _cached(parameter) is not None


@outside_modes
def storage_of(parameter: Parameter) -> UntypedStorage:
    return parameter.untyped_storage()


@outside_modes
def is_its_own_shard(parameter: Parameter) -> bool:
    """A lone rank gathers without copying."""
    cached = _cached(parameter)
    return bool((parameter if cached is None else cached).data_ptr() == parameter.ds_tensor.data_ptr())


def _cached(parameter: Parameter) -> torch.Tensor | None:
    weight = vars(parameter).get(RECORD)
    return None if weight is None else weight.cached


def hpz_shards(parameters: Collection[Parameter]) -> list[torch.Tensor]:
    """The secondary shards that hpZ holds at present, whether DeepSpeed or the patch has made them."""
    shards = [parameter.ds_secondary_tensor for parameter in parameters]
    shards += [weight_of(parameter).hpz.secondary for parameter in parameters if RECORD in vars(parameter)]
    return [shard for shard in shards if shard is not None]


def has_plain_shards(engine: engines.Engine, parameters: Collection[Parameter]) -> bool:
    """Whether no weight is quantized, on NVMe, or gathered in another dtype."""
    return not engine.zero_quantized_weights() and all(
        p.nvme_swapper is None and p.ds_tensor.dtype == p.dtype == getattr(p, "comm_dtype", p.dtype) for p in parameters
    )


def without_cpu_staging() -> ExitStack:
    """Stock 0.20.3 and 0.20.4 lose every reduction that they move to the CPU for gloo, which hides other faults."""
    undo = ExitStack()
    if get_accelerator().device_name() == "cuda":  # Apple's GPUs cannot do without it.
        patch_item(undo, import_module("deepspeed.comm.torch"), "comm._needs_cpu_staging", lambda *_: False)
    return undo


class _CollectiveObserver(Observer):
    """Announces a patched engine's gathers and reductions."""

    def __init__(self, announce: Announce) -> None:
        self._announce = announce

    def before_gather(self, weights: Sequence[ShardedParam]) -> None:
        self._announce("gather", [weight.parameter for weight in weights])

    def before_reduction(self, weights: Sequence[ShardedParam]) -> None:
        self._announce("reduce the gradients of", [weight.parameter for weight in weights])


class _GradientObserver(Observer):
    """Passes on each parameter of a patched engine whose gradient waits for its reduction."""

    def __init__(self, note: Callable[[Parameter], None]) -> None:
        self._note = note

    def gradients_pending(self, weights: Sequence[ShardedParam]) -> None:
        for weight in weights:
            self._note(weight.parameter)


def before_collectives(undo: ExitStack, engine: engines.Engine, announce: Announce) -> None:
    """Calls `announce` before ZeRO-3 communicates."""
    offload = require_zero3(engine, "check_ranks")
    optimizer = engines.optimizer_of(engine)

    def announcing(action: str, subjects: Callable[..., list[Any]] | None = None) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            found = subjects(*args, **kwargs) if subjects else []
            if found or not subjects:
                announce(action, found)
            return original(*args, **kwargs)

        return wrapper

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
        has_hooks = last and last[0].id in torch_internals.forward_hooks(offload.module)[1]
        if has_hooks and not torch_internals.in_backward():
            announce("gather", [module])

    patched = PatchedEngine.of(engine)
    if patched is None:
        coordinator = offload.get_param_coordinator()
        patch(undo, coordinator, "coordinator.reset_step", announcing("call the model"))
        patch(undo, coordinator, "coordinator.trace_prologue", announcing("gather", lambda module: [module]))
        if optimizer is not None:
            before_reduction = announcing("reduce the gradients of", bucketed)
            patch(undo, optimizer, f"optimizer.{engines.REDUCE_BUCKET}", before_reduction)
    else:
        patched.state.observe(undo, _CollectiveObserver(announce))
        # Ranks may differ inside a block.
        blocks = blocks_of(engine)
        parts = {part for block in blocks for part in module_tree.modules(block) if part is not block}
        for module in module_tree.modules(offload.module):
            if module not in parts and fetched_with(module, blocks):
                undo.enter_context(nn.Module.register_forward_pre_hook(module, announce_call, prepend=True))
    for parameter in filter(is_sharded, module_tree.parameters(offload.module)):
        patch(undo, parameter, "parameter.all_gather", announcing("gather", missing(parameter)))
    if optimizer is not None:
        patch(undo, optimizer, "optimizer.step", announcing("take an optimizer step"))


def on_gradient_delivered(undo: ExitStack, engine: engines.Engine, note: Callable[[Parameter], None]) -> None:
    """Calls `note` as each gradient leaves autograd's hands."""

    def reduce(original: Callable[[Parameter], None], parameter: Parameter) -> None:
        note(parameter)
        original(parameter)

    patched = PatchedEngine.of(engine)
    if patched is None:
        patch(undo, engine.optimizer, "optimizer.reduce_ready_partitions_and_remove_grads", reduce)
    else:
        patched.state.observe(undo, _GradientObserver(note))


@outside_modes
def has_full_gradient(engine: engines.Engine, parameter: Parameter) -> bool:
    if parameter.grad is not None:
        return True
    patched = PatchedEngine.of(engine)
    return patched is not None and patched.state.has_partial_gradient(weight_of(parameter))


def when_destroyed(undo: ExitStack, offload: engines.Offload) -> None:
    """Closes `undo` with the engine, so that nothing here keeps it alive."""

    def destroy(original: Callable[[], None]) -> None:
        undo.close()
        original()

    patch(undo, offload, "offload.destroy", destroy)


def optimizer_states(engine: engines.Engine) -> list[torch.Tensor]:
    patched = PatchedEngine.of(engine)
    if patched is not None and patched.optimizer_state is not None:
        return patched.optimizer_state.tensors()
    return [value for state in engine.optimizer.state.values() for value in state.values() if torch.is_tensor(value)]


def gradient_buffers(optimizer: engines.Optimizer) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The buffers for the gradients' shards, and the reduce buckets."""
    shards = engines.gradient_buffers(optimizer)
    buckets = [bucket.buffer for bucket in getattr(optimizer, "ipg_buckets", {}).values()]
    buckets.append(getattr(optimizer, "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer", None))
    return shards, [bucket for bucket in buckets if bucket is not None]


def still_in_a_gather_buffer(engine: engines.Engine) -> list[Parameter]:
    """Stock keeps a prefetch's buffer, beside the copies, until each of its parameters has been asked for."""
    handles = set(engine.module.ds_inflight_param_registry.values())
    handles = {inner for handle in handles for inner in getattr(handle, "handles", [handle])}
    return [p for handle in handles for p in getattr(handle, "params", ()) if p.ds_status is AVAILABLE]
