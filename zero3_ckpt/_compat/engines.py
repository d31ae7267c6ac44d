"""Finds the parts of a DeepSpeed engine."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedHybridEngine
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zero3_ckpt._compat import module_tree, torch_internals

# DeepSpeed ships no types.
Engine = Any
Optimizer = Any
Parameter = Any  # An nn.Parameter with DeepSpeed's attributes.
Offload = Any  # The object that owns the module hooks and the coordinator.

_STOCK_HOOK_HOMES = (parameter_offload.__name__, "deepspeed.utils.nvtx")
# What DeepSpeed adds to each module of an engine's model.
MODULE_ATTRIBUTES = {
    "_external_params", "_original_parameters", "all_parameters", "applied_pre_backward_ref_cnt",
    "ds_external_parameters", "ds_grads_remaining", "ds_id", "ds_inflight_param_registry", "ds_recompute_parameters",
    "post_bwd_fn", "pre_bwd_fn",
}  # fmt: skip
REDUCE_BUCKET = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"
_GRADIENT_SHARDS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"


def is_stock_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) in _STOCK_HOOK_HOMES


def has_stock_hooks(module: nn.Module) -> bool:
    return any(map(is_stock_hook, torch_internals.forward_hooks(module)[1].values()))


def device() -> str:
    return get_accelerator().current_device_name()


def stock_models() -> list[nn.Module]:
    """The models of live ZeRO-3 engines that are not patched."""
    return list(filter(has_stock_hooks, parameter_offload.FWD_MODULE_STACK))


def offload_of(engine: Engine) -> Offload | None:
    """This is None below stage 3. An engine without an optimizer keeps it in the optimizer's place."""
    found = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    return found if isinstance(found, DeepSpeedZeRoOffload) else None


def optimizer_of(engine: Engine) -> Optimizer | None:
    return engine.optimizer if isinstance(engine.optimizer, DeepSpeedZeroOptimizer_Stage3) else None


def dtype_in_config(engine: Engine) -> torch.dtype | None:
    """The dtype to which the engine casts its model, if the config names one."""
    if engine.fp16_enabled():
        return torch.float16
    return torch.bfloat16 if engine.bfloat16_enabled() else None


def may_quantize(engine: Engine) -> bool:
    """Frozen weights may be quantized at any time after the engine is built."""
    offload: Offload = offload_of(engine)
    return offload.zero_quantized_weights or offload.zero_quantized_nontrainable_weights


def trained_parameters(optimizer: Optimizer) -> list[Parameter]:
    return [parameter for group in optimizer.fp16_groups for parameter in group if parameter.requires_grad]


def trainable_outside_optimizer(engine: Engine) -> dict[str, Parameter]:
    """The sharded parameters that require a gradient and have no master, by name."""
    optimizer = optimizer_of(engine)
    trained = {parameter.ds_id for parameter in trained_parameters(optimizer)} if optimizer else set()
    return {
        name: parameter
        for parameter, name in engine.param_names.items()
        if parameter.requires_grad and hasattr(parameter, "ds_id") and parameter.ds_id not in trained
    }


def gradient_shard(optimizer: Optimizer, parameter: Parameter, for_the_step: bool = False) -> Tensor:
    """Where reductions add up. An offloaded optimizer steps on a copy in float32, which may be swapped out to NVMe."""
    if for_the_step and optimizer.offload_optimizer and not optimizer.swap_optimizer:
        sub_group, offset, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
        return optimizer.fp32_partitioned_groups_flat[sub_group].grad[offset : offset + size]
    return getattr(optimizer, _GRADIENT_SHARDS)[parameter.ds_id]


def gradient_buffers(optimizer: Optimizer) -> list[Tensor]:
    """The flat buffers that hold those shards. Newer releases have one for each dtype."""
    by_dtype = getattr(optimizer, "grad_partitions_flat_buffers", None)
    return [optimizer.grad_partitions_flat_buffer] if by_dtype is None else list(by_dtype.values())


def hand_over_gradient_shards(optimizer: Optimizer) -> None:
    """DeepSpeed would step with zeros for a parameter that has a gradient, but was frozen in the last backward."""
    shards = getattr(optimizer, _GRADIENT_SHARDS)
    for sub_group, ids in enumerate(optimizer.fp16_partitioned_groups_flat_id):
        optimizer.averaged_gradients[sub_group] = list(map(shards.get, ids))


def torch_optimizers(optimizer: Optimizer) -> list[Any]:
    """Under partial offload, a second optimizer with the same groups trains what stays on the device."""
    backup = getattr(optimizer, "backup_optimizer", None)
    return [optimizer.optimizer] if backup is None else [optimizer.optimizer, backup]


def first_sharded(model: nn.Module) -> Parameter:
    return next(parameter for parameter in module_tree.parameters(model) if hasattr(parameter, "ds_id"))


def process_group(engine: Engine) -> Any:
    """The ranks over which the model is sharded."""
    optimizer = optimizer_of(engine)
    group = optimizer.dp_process_group if optimizer else first_sharded(engine.module).ds_process_group
    return group or dist.group.WORLD


def unsafe_option(engine: Engine) -> str | None:
    """Names what takes over the gathers or reductions that the patch has to steer."""
    optimizer = optimizer_of(engine)
    if getattr(offload_of(engine), "zenflow", False):
        return "ZenFlow"
    if hasattr(engine, "is_deepcompile_enabled") and engine.is_deepcompile_enabled():
        return "DeepCompile"
    if isinstance(engine, DeepSpeedHybridEngine):
        return "the hybrid engine"
    if getattr(optimizer, "autoep_folding_tp_group", None) is not None:
        return "AutoEP folding"
    if optimizer is not None and type(optimizer) is not DeepSpeedZeroOptimizer_Stage3:
        return type(optimizer).__name__  # MiCS, SuperOffload and Reflow have classes of their own.
    return None


def missing_attributes(engine: Engine) -> list[str]:
    """Those that the patch needs, and that exist only once an engine is built."""
    offload: Offload = offload_of(engine)
    of_parameter = "ds_active_sub_modules ds_persist ds_status is_external_param ds_zero_param_process_group"
    wanted = [
        (offload, ["forward_hooks", "backward_hooks", "persistent_parameters"]),
        (offload.module, ["_external_params"]),
        (first_sharded(offload.module), of_parameter.split()),
    ]
    if (optimizer := optimizer_of(engine)) is not None:
        bucket = "ipg_buckets" if hasattr(optimizer, "ipg_buckets") else "params_in_ipg_bucket"
        names = [bucket, "fp16_groups", "_grad_acc_hooks", "_leaf_module_hooks", "reduce_and_partition_stream"]
        wanted.append((optimizer, [*names, _GRADIENT_SHARDS, "grad_position", "gradient_accumulation_dtype"]))
    return [name for owner, names in wanted for name in names if not hasattr(owner, name)]


class StockHooks:
    """The four hooks that DeepSpeed puts on a module, once for each parent that the module has."""

    def __init__(self) -> None:
        self.before: list[RemovableHandle] = []
        self.after: list[RemovableHandle] = []
        self.backward: list[RemovableHandle] = []

    def is_complete(self) -> bool:
        return 2 * len(self.before) == 2 * len(self.after) == len(self.backward) > 0


def stock_hooks(offload: Offload) -> dict[nn.Module, StockHooks]:
    """DeepSpeed's own hooks by module. Hooks that other libraries keep in the same lists are left out."""
    found: dict[nn.Module, StockHooks] = defaultdict(StockHooks)
    forward = {handle.id: handle for handle in offload.forward_hooks}
    backward = {handle.id: handle for handle in offload.backward_hooks}
    for module in module_tree.modules(offload.module):
        before, after = torch_internals.forward_hooks(module)
        for key, hook in [*before.items(), *after.items()]:
            if not is_stock_hook(hook):
                continue
            if key in backward:
                found[module].backward.append(backward[key])
            elif key in forward and key in before:
                found[module].before.append(forward[key])
            elif key in forward:
                found[module].after.append(forward[key])
    return found


def stop_reducing(optimizer: Optimizer, needs_buckets: bool) -> None:
    """Removes DeepSpeed's gradient hooks, and frees its reduce buckets if nothing will go through them."""
    for handle in optimizer._grad_acc_hooks + optimizer._leaf_module_hooks:
        handle.remove()
    if needs_buckets:
        return
    for bucket in getattr(optimizer, "ipg_buckets", {}).values():
        if bucket.buffer is not None:
            bucket.buffer = bucket.buffer.new_empty(0)


def finish_stock_gather(parameter: Any) -> None:
    """Waits for a parameter that an unpatched engine is prefetching."""
    for model in parameter_offload.FWD_MODULE_STACK:
        if parameter in (in_flight := getattr(model, "ds_inflight_param_registry", {})):
            in_flight.pop(parameter).wait()


def is_added_by_zero(name: str) -> bool:
    """Whether DeepSpeed or the patch gives a sharded parameter this attribute."""
    return name.startswith(("ds_", "_ds_", "_z3_", "_zero3_ckpt")) or name in _PARAMETER_ATTRIBUTES


_PARAMETER_ATTRIBUTES = {
    "aligned_size", "all_gather", "all_gather_coalesced", "comm_dtype", "convert_to_zero_parameters",
    "is_external_param", "item", "nvme_swapper", "padding_size", "partition", "partition_gradients", "partition_numel",
    "reduce_gradients_at_owner", "__reduce_ex__",
}  # fmt: skip


def lower_loss_scale(optimizer: Optimizer) -> None:
    """Does to the scale what a step with an overflow does."""
    if scaler := getattr(optimizer, "torch_autocast_gradscaler", None):
        scaler.update(scaler.get_scale() * scaler.get_backoff_factor())
    else:
        optimizer.loss_scaler.update_scale(True)
