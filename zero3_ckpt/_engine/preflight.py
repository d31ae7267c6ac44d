"""Checks the installed torch and DeepSpeed before anything is touched."""

import functools
import importlib
import inspect
import pkgutil
import warnings
from dataclasses import dataclass

from packaging.version import Version

from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning


@dataclass(frozen=True)
class Package:
    """torch or DeepSpeed, with the releases of it that are supported."""

    name: str
    oldest: str
    newest: str  # The newest that was tested.

    @property
    def version(self) -> str:
        return str(importlib.import_module(self.name.lower()).__version__)

    def is_too_old(self) -> bool:
        return _release(self.version) < _release(self.oldest)

    def is_newer_than_tested(self) -> bool:
        newest = _release(self.newest)
        return _release(self.version)[: len(newest)] > newest

    def refusal(self, cause: str) -> Zero3CkptError:
        install = f"pip install '{self.name.lower()}=={self.newest}.*'"
        remedy = f"Install a supported release ({install})"
        if not self.is_too_old() and not self.is_newer_than_tested():
            remedy = (
                "This release is supported, so this copy has been changed. Import zero3_ckpt.patch before any "
                f"library that patches {self.name}, or reinstall it ({install} --force-reinstall --no-deps)"
            )
        return Zero3CkptError(
            f"zero3_ckpt cannot work with {self.name} {self.version}: {cause}. It supports {self.name} "
            f"{self.oldest} to {self.newest}. {remedy}, or set ZERO3_CKPT=0 to run without the patch."
        )


DEEPSPEED = Package("DeepSpeed", "0.16.4", "0.20.4")
TORCH = Package("torch", "2.6", "2.16")
SUPPORTED = f"DeepSpeed {DEEPSPEED.oldest} to {DEEPSPEED.newest} on torch {TORCH.oldest} to {TORCH.newest}"

_ZERO = "deepspeed.runtime.zero"
_OFFLOAD = f"{_ZERO}.parameter_offload:DeepSpeedZeRoOffload"
_COORDINATOR = f"{_ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator"
_OPTIMIZER = f"{_ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3"
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"

# Each name, with the number of positional arguments that it has to take (self included) if that can be read.
_REQUIRED: dict[Package, dict[str, int | None]] = {
    TORCH: {
        "torch.autograd:_get_sequence_nr": None,
        "torch.autograd:_is_checkpoint_valid": 0,
        "torch.autograd:Variable._execution_engine.queue_callback": None,
        "torch:_C._functions.AccumulateGrad._sequence_nr": None,  # The abstract Node lacks it in torch 2.6.
        "torch:_C._current_graph_task_id": None,
        "torch:_C._current_autograd_node": None,
        "torch:_C._are_functorch_transforms_active": None,
        "torch:_C._DisableFuncTorch": None,
        "torch:_C._get_dispatch_stack_at": None,
        "torch:_C._is_any_autocast_enabled": None,
        "torch:_C._has_storage": None,
        "torch:_C._is_alias_of": None,
        "torch:_C._pop_torch_dispatch_stack": None,
        "torch:_C._push_on_torch_dispatch_stack": None,
        "torch:_C._storage_Use_Count": None,
        "torch:_C._swap_tensor_impl": None,
        "torch:_C.DisableTorchFunctionSubclass": None,
        "torch:_C._EnableTorchFunction": None,
        "torch:_C._is_torch_function_mode_enabled": None,
        "torch:_C._set_throw_on_mutable_data_ptr": None,
        "torch:Tensor._make_wrapper_subclass": None,
        "torch.nn.modules.module:_global_forward_hooks": None,
        "torch.nn.modules.module:_global_forward_pre_hooks": None,
        "torch:_chunk_cat": None,
        "torch:_C._autograd.SavedTensor": None,
        "torch.distributed.distributed_c10d:_get_default_store": 0,
        "torch.distributed.distributed_c10d:ProcessGroup._get_sequence_number_for_group": None,
        "torch:Tensor._base": None,
        "torch:Tensor._use_count": None,
        "torch:Tensor._backward_hooks": None,
        "torch:Tensor._post_accumulate_grad_hooks": None,
    },
    DEEPSPEED: {
        f"{_ZERO}.parameter_offload:FWD_MODULE_STACK": None,
        f"{_ZERO}.parameter_offload:ZeROOrderedDict.__getitem__": 2,
        f"{_ZERO}.partition_parameters:ZeroParamStatus.NOT_AVAILABLE": None,
        f"{_ZERO}.partition_parameters:_init_external_params": 1,
        f"{_ZERO}.partition_parameters:Init._post_init_method": 2,
        f"{_ZERO}.partition_parameters:Init._partition": 2,
        f"{_ZERO}.partition_parameters:Init.unpatch_init_and_builtins": 1,
        f"{_ZERO}.linear:LinearFunctionForZeroStage3": None,
        "deepspeed.comm:allgather_fn": 2,
        "deepspeed.comm:reduce_scatter_fn": 2,
        f"{_ZERO}.partition_parameters:register_external_parameter": 2,
        f"{_ZERO}.utils:apply_to_tensors_only": 2,
        "deepspeed.runtime.swap_tensor.partitioned_param_swapper:PartitionedParamStatus": None,
        f"{_OFFLOAD}._register_deepspeed_module": 2,
        f"{_OFFLOAD}.get_param_coordinator": 1,
        f"{_OFFLOAD}.destroy": 1,
        f"{_COORDINATOR}.reset_step": 1,
        f"{_OFFLOAD}.partition_all_parameters": 1,
        f"{_OPTIMIZER}.reduce_ready_partitions_and_remove_grads": 2,
        f"{_OPTIMIZER}._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads": None,
        f"{_OPTIMIZER}.reduce_independent_p_g_buckets_and_remove_grads": 2,
        f"{_OPTIMIZER}.get_local_fp32_param": 2,
        f"{_OPTIMIZER}.set_local_hp_param": 3,
        f"{_OPTIMIZER}.independent_gradient_partition_epilogue": 1,
        f"{_OPTIMIZER}.partition_grads": 3,
        f"{_OPTIMIZER}.zero_grad": 1,
        f"{_OPTIMIZER}.step": 1,
        "deepspeed:DeepSpeedHybridEngine": None,
        f"{_ENGINE}.backward": 2,
        f"{_ENGINE}.allreduce_gradients": 1,
    },
}
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def check() -> bool:
    """Raises unless the patch can run here. Warns, and returns False, if a release is newer than the tested ones."""
    _check_that_deepspeed_imports()
    for package, required in _REQUIRED.items():
        if package.is_too_old():
            raise package.refusal("this release is too old")
        if missing := [name for name, arguments in required.items() if not _fits(name, arguments)]:
            raise package.refusal(f"missing or changed: {', '.join(missing)}")
    _check_torch_behaviour()
    newer = [package for package in _REQUIRED if package.is_newer_than_tested()]
    for package in newer:
        _warn_of_newer(package, package.version)
    return not newer


def _check_that_deepspeed_imports() -> None:
    """DeepSpeed 0.18.4, for one, uses torch.jit.script, which torch 2.16 lacks."""
    try:
        importlib.import_module("deepspeed")
    except Exception as error:
        raise Zero3CkptError(
            f"DeepSpeed cannot be imported on torch {TORCH.version}, with or without zero3_ckpt "
            f"({type(error).__name__}: {error}). Install a newer one (pip install 'deepspeed=={DEEPSPEED.newest}.*'), "
            "or an older torch if your framework pins DeepSpeed."
        ) from error


def _check_torch_behaviour() -> None:
    import torch

    from zero3_ckpt._compat import checkpoints

    if missing := [table for table in _HOOK_TABLES if not hasattr(torch.nn.Module(), table)]:
        raise TORCH.refusal(f"nn.Module lacks {', '.join(missing)}")
    if checkpoints.learn() is None:
        raise TORCH.refusal("a checkpoint's recomputation cannot be told from its forward")


@functools.cache
def _warn_of_newer(package: Package, version: str) -> None:
    warnings.warn(
        f"{package.name} {version} is newer than the releases that zero3_ckpt was tested on ({package.oldest} to "
        f"{package.newest}). Its internals look the same, so the patch is on. Run `zero3-ckpt check` to be sure.",
        Zero3CkptWarning,
        stacklevel=4,
    )


def _release(version: str) -> tuple[int, ...]:
    return Version(version.split("+")[0]).release


def _fits(name: str, arguments: int | None) -> bool:
    try:
        found = pkgutil.resolve_name(name)
        if arguments is not None:
            inspect.signature(found).bind(*range(arguments))
    except (ImportError, AttributeError, TypeError):
        return False
    return found is not None
