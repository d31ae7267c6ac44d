"""What some DeepSpeed releases lack or get wrong. Each is recognised by its code, not by its version number."""

from contextlib import ExitStack

import torch
import torch.distributed as dist
from deepspeed import comm
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

from zero3_ckpt._compat import engines, module_tree, torch_internals
from zero3_ckpt._compat.engines import REDUCE_BUCKET, Engine, Offload, Optimizer, Parameter
from zero3_ckpt._patches import patch


def needs_whole_gradients(optimizer: Optimizer) -> bool:
    """Up to 0.19.7, Muon orthogonalises whatever is reduced. Later releases wait for the step."""
    return getattr(optimizer, "use_muon", False) and not hasattr(optimizer, "_apply_muon_to_accumulated_grads")


def own_reduction_dtype(optimizer: Optimizer, parameter: Parameter) -> torch.dtype | None:
    """The dtype that the gradient is sent in, or None if its reduction is more than an average over all ranks."""
    is_scaled = optimizer.sequence_parallel_size != 1 or optimizer.gradient_predivide_factor != 1
    is_expert = dist.get_world_size(parameter.ds_process_group) != dist.get_world_size(optimizer.dp_process_group)
    if is_scaled or is_expert or optimizer.all2all_process_group is not None or needs_whole_gradients(optimizer):
        return None
    if hasattr(optimizer, "get_param_comm_dtype"):
        return optimizer.get_param_comm_dtype(parameter)
    return optimizer.communication_data_type


def reduce_in_deepspeed(optimizer: Optimizer, parameters: list[Parameter]) -> None:
    """Sends their `.grad` through DeepSpeed's buckets, and leaves those empty. Before 0.17.2 there is only one."""
    buckets = getattr(optimizer, "ipg_buckets", None)
    with ExitStack() as undo:
        if dist.get_backend(optimizer.dp_process_group) == "gloo":
            # From 0.20.3, a GPU's tensors go to the CPU and back, and the input is copied over the output inside it.
            patch(undo, comm, "comm.reduce_scatter_fn", lambda send, out, data, **kw: send(out, data.clone(), **kw))
        undo.callback(_empty_buckets, optimizer)
        for parameter in parameters:
            optimizer.reduce_independent_p_g_buckets_and_remove_grads(parameter)
        reduce_bucket = getattr(optimizer, REDUCE_BUCKET)
        if buckets is None:
            reduce_bucket()
        else:
            for dtype in sorted(buckets, key=str):
                reduce_bucket(dtype)


def _empty_buckets(optimizer: Optimizer) -> None:
    getattr(optimizer, "params_in_ipg_bucket", []).clear()
    for bucket in getattr(optimizer, "ipg_buckets", {}).values():
        bucket.params.clear()
        bucket.elements = 0


def gathers_sequentially(engine: Engine) -> bool:
    """This option, from 0.18.5, saves memory. DeepSpeed then sets the prefetch to 1, and means none by it."""
    return hasattr(type(engine), "zero_allgather_sequential") and engine.zero_allgather_sequential()


def is_coalescing(optimizer: Optimizer) -> bool:
    """From 0.19.1, `engine.coalesce_grad_reduction()` holds all reductions back."""
    return optimizer.__dict__.get("_coalesce_grad_reduction", False)


def is_at_boundary(optimizer: Optimizer) -> bool:
    """Whether this is a step's last backward. Older releases have an attribute for it, and newer ones a method."""
    boundary = optimizer.is_gradient_accumulation_boundary
    return bool(boundary() if callable(boundary) else boundary)


def finish_direct_backward(optimizer: Optimizer) -> None:
    """Does what DeepSpeed's hook on the last parameter would. That has no effect unless it saw the backward begin."""
    if hasattr(optimizer, "run_grad_acc_post_hooks"):
        optimizer.run_grad_acc_post_hooks()


def leave_backward(optimizer: Optimizer) -> None:
    """A backward that raised, or that passed several engine calls, never counts itself out."""
    for _ in range(getattr(optimizer, "_backward_active_depth", 0)):
        optimizer.exit_backward()


def supports_loss_backward(engine: Engine) -> bool:
    """From 0.18.3, hooks on the engine's outputs scale and finish a `loss.backward()`."""
    return hasattr(engine, "_backward_prologue_per_tensor")


def scales_only_at_outputs(engine: Engine) -> bool:
    """0.18.3 to 0.19.5 divide by the accumulation steps at the engine's outputs, and miss any other path."""
    return supports_loss_backward(engine) and not hasattr(engine_module, "_ENGINE_BACKWARD_GRAPH_TRACKER")


def overwrites_gradients(optimizer: Optimizer) -> bool:
    """Before 0.20, a second reduction in a step's first backward replaces the first. See `accumulation.py`."""
    return not hasattr(optimizer, "_fill_missing_grad_partitions")


def drop_references(engine: Engine, offload: Offload) -> None:
    """Removes what keeps a destroyed engine alive on releases before 0.20."""
    if not hasattr(offload, "_has_fwd_stack_entry") and offload.module in FWD_MODULE_STACK:
        FWD_MODULE_STACK.remove(offload.module)
    for name in ("module_forward_pre_hook", "module_forward_post_hook"):
        if handle := getattr(engine, name, None):
            handle.remove()
    before = torch_internals.forward_hooks(offload.module)[0]
    if not hasattr(offload, "fwd_pre_hook"):
        for key in [key for key, hook in before.items() if engines.is_stock_hook(hook)]:
            del before[key]
    for parameter in module_tree.parameters(offload.module):
        if getattr(parameter, "_z3_optimizer", None) is engine.optimizer:
            parameter._z3_optimizer = None
