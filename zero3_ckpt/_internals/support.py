"""Checks the installed torch and DeepSpeed before anything is touched."""

import functools
import inspect
import pkgutil
import warnings

from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning

OLDEST_DEEPSPEED, NEWEST_DEEPSPEED, OLDEST_TORCH = "0.16.4", "0.20.3", "2.6"
SUPPORTED = f"DeepSpeed {OLDEST_DEEPSPEED} to {NEWEST_DEEPSPEED} on torch {OLDEST_TORCH} or newer"

_ZERO = "deepspeed.runtime.zero"
_OFFLOAD = f"{_ZERO}.parameter_offload:DeepSpeedZeRoOffload"
_COORDINATOR = f"{_ZERO}.partitioned_param_coordinator:PartitionedParameterCoordinator"
_OPTIMIZER = f"{_ZERO}.stage3:DeepSpeedZeroOptimizer_Stage3"
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"

# Each name, with the number of positional arguments that it has to take (self included) if that can be read.
_REQUIRED: dict[str, int | None] = {
    "torch.autograd:_get_sequence_nr": None,
    "torch.autograd:_is_checkpoint_valid": 0,
    "torch.autograd:Variable._execution_engine.queue_callback": None,
    "torch:_C._functions.AccumulateGrad._sequence_nr": None,  # the abstract Node lacks it in torch 2.6
    "torch:_C._current_graph_task_id": None,
    "torch:_C._current_autograd_node": None,
    "torch:Tensor._base": None,
    "torch:Tensor._backward_hooks": None,
    "torch:Tensor._post_accumulate_grad_hooks": None,
    f"{_ZERO}.parameter_offload:FWD_MODULE_STACK": None,
    f"{_ZERO}.parameter_offload:ZeROOrderedDict.__getitem__": 2,
    f"{_ZERO}.partition_parameters:ZeroParamStatus.NOT_AVAILABLE": None,
    f"{_ZERO}.partition_parameters:register_external_parameter": 2,
    f"{_ZERO}.utils:apply_to_tensors_only": 2,
    f"{_OFFLOAD}._register_deepspeed_module": 2,
    f"{_OFFLOAD}.get_param_coordinator": 1,
    f"{_OFFLOAD}.pre_sub_module_forward_function": 2,
    f"{_OFFLOAD}.post_sub_module_forward_function": 2,
    f"{_OFFLOAD}.pre_sub_module_backward_function": 2,
    f"{_OFFLOAD}.post_sub_module_backward_function": 2,
    f"{_OFFLOAD}.destroy": 1,
    f"{_COORDINATOR}.reset_step": 1,
    f"{_COORDINATOR}.trace_prologue": 2,
    f"{_COORDINATOR}.record_module": 2,
    f"{_COORDINATOR}.is_record_trace": 1,
    f"{_COORDINATOR}.is_complete_trace": 1,
    f"{_COORDINATOR}.is_invalid_trace": 1,
    f"{_COORDINATOR}._invalidate_trace": 1,
    f"{_COORDINATOR}._clean_inflight_param_registry": 1,
    f"{_COORDINATOR}._PartitionedParameterCoordinator__release_param": 2,
    f"{_OPTIMIZER}.reduce_ready_partitions_and_remove_grads": 2,
    f"{_OPTIMIZER}.independent_gradient_partition_epilogue": 1,
    f"{_OPTIMIZER}.partition_grads": 3,
    f"{_OPTIMIZER}.zero_grad": 1,
    f"{_OPTIMIZER}.step": 1,
    "deepspeed:DeepSpeedHybridEngine": None,
    f"{_ENGINE}.backward": 2,
    f"{_ENGINE}.allreduce_gradients": 1,
}


def check() -> bool:
    """Raises unless the patch can run here. Warns, and returns False, on a release newer than the tested ones."""
    import deepspeed
    import torch
    from packaging.version import Version

    def release(version: str) -> tuple[int, ...]:
        return Version(version.split("+")[0]).release

    if release(deepspeed.__version__) < release(OLDEST_DEEPSPEED):
        raise unsupported("this DeepSpeed release is too old")
    if release(torch.__version__) < release(OLDEST_TORCH):
        raise unsupported("this torch release is too old")
    if problems := [name for name, arguments in _REQUIRED.items() if not _fits(name, arguments)] + _torch_problems():
        raise unsupported(f"missing or changed: {', '.join(problems)}")
    if release(deepspeed.__version__) > release(NEWEST_DEEPSPEED):
        _warn_of_newer(deepspeed.__version__)
        return False
    return True


def unsupported(cause: str) -> Zero3CkptError:
    import deepspeed
    import torch

    return Zero3CkptError(
        f"zero3_ckpt cannot patch DeepSpeed {deepspeed.__version__} on torch {torch.__version__}: {cause}. "
        f"It supports {SUPPORTED}. Install such a release (pip install deepspeed=={NEWEST_DEEPSPEED}), "
        "or set ZERO3_CKPT=0 to run stock."
    )


@functools.cache
def _warn_of_newer(version: str) -> None:
    warnings.warn(
        f"DeepSpeed {version} is newer than the releases that zero3_ckpt was tested on ({OLDEST_DEEPSPEED} to "
        f"{NEWEST_DEEPSPEED}). Its internals look the same, so the patch is on. Run `zero3-ckpt check` to be sure.",
        Zero3CkptWarning,
        stacklevel=4,
    )


def _fits(name: str, arguments: int | None) -> bool:
    try:
        found = pkgutil.resolve_name(name)
        if arguments is not None:
            inspect.signature(found).bind(*range(arguments))
    except (ImportError, AttributeError, TypeError):
        return False
    return found is not None


def _torch_problems() -> list[str]:
    """What no dotted name reaches: a nested function, and a module's own attributes."""
    import torch.utils.checkpoint

    generator = getattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator", None)
    constants = inspect.unwrap(generator).__code__.co_consts if generator else ()
    problems = [] if "recompute_fn" in [getattr(code, "co_name", "") for code in constants] else ["recompute_fn"]
    tables = ("_forward_pre_hooks", "_forward_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called")
    return problems + [f"Module.{table}" for table in tables if not hasattr(torch.nn.Module(), table)]
