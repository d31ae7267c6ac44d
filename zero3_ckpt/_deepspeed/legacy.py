"""What some DeepSpeed releases lack or get wrong. Each is recognised by its code, not by its version number."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import comm
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

from zero3_ckpt import _torch
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.engines import Engine, Offload, Optimizer
from zero3_ckpt._deepspeed.patches import REDUCE_BUCKET, Patch
from zero3_ckpt._weights import Weight
from zero3_ckpt._wrapping import wrap

Parameter = Any


def needs_whole_gradients(optimizer: Optimizer) -> bool:
    """Up to 0.19.7, Muon orthogonalises whatever is reduced. Later releases wait for the step."""
    return getattr(optimizer, "use_muon", False) and not hasattr(optimizer, "_apply_muon_to_accumulated_grads")


def own_reduction_dtype(optimizer: Optimizer, weight: Weight) -> torch.dtype | None:
    """The dtype that the gradient is sent in, or None if its reduction is more than an average over all ranks."""
    is_scaled = optimizer.sequence_parallel_size != 1 or optimizer.gradient_predivide_factor != 1
    is_expert = weight.ranks != dist.get_world_size(optimizer.dp_process_group)
    if is_scaled or is_expert or optimizer.all2all_process_group is not None or needs_whole_gradients(optimizer):
        return None
    if hasattr(optimizer, "get_param_comm_dtype"):
        return optimizer.get_param_comm_dtype(weight.parameter)
    return optimizer.communication_data_type


def reduce_in_deepspeed(optimizer: Optimizer, parameters: list[Parameter]) -> None:
    """Sends their `.grad` through DeepSpeed's buckets, and leaves those empty. Before 0.17.2 there is only one."""
    buckets = getattr(optimizer, "ipg_buckets", None)
    with ExitStack() as undo:
        if dist.get_backend(optimizer.dp_process_group) == "gloo":
            # From 0.20.3, a GPU's tensors go to the CPU and back, and the input is copied over the output inside it.
            wrap(undo, comm, "reduce_scatter_fn", lambda send, out, tensor, **kw: send(out, tensor.clone(), **kw))
        undo.callback(_empty_buckets, optimizer)
        for parameter in parameters:
            optimizer.reduce_independent_p_g_buckets_and_remove_grads(parameter)
        for arguments in [()] if buckets is None else [(dtype,) for dtype in sorted(buckets, key=str)]:
            getattr(optimizer, REDUCE_BUCKET)(*arguments)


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
    return hasattr(engine, Patch.SCALE_OUTPUT_GRADIENT.method)


def scales_only_at_outputs(engine: Engine) -> bool:
    """0.18.3 to 0.19.5 divide by the accumulation steps at the engine's outputs, and miss any other path."""
    return supports_loss_backward(engine) and not hasattr(engine_module, "_ENGINE_BACKWARD_GRAPH_TRACKER")


def repair_optimizer(undo: ExitStack, optimizer: Optimizer, streams: Streams, trained: list[Parameter]) -> None:
    if not hasattr(optimizer, "_fill_missing_grad_partitions"):
        _Accumulation(undo, optimizer, streams, trained)


class _Accumulation:
    """Before 0.20, a reduced gradient overwrites its shard all through a step's first backward, and adds later.

    That loses the first of two gradients, and leaves the last step's in a parameter that gets none.
    Here each parameter's first gradient of a step overwrites, and a missing one is zero.
    """

    def __init__(self, undo: ExitStack, optimizer: Optimizer, streams: Streams, trained: list[Parameter]) -> None:
        self._optimizer, self._streams, self._trained = optimizer, streams, trained
        self._touches_grad = streams.exist and not hasattr(optimizer, "ipg_buckets")  # Even if it is None.
        # For the id of each parameter written in this step: whether the optimizer will see all of its gradient.
        self._complete: dict[int, bool] = {}
        Patch.PARTITION_GRADIENTS.apply(undo, optimizer, self._partition_grads)
        Patch.EPILOGUE.apply(undo, optimizer, self._epilogue)
        Patch.ZERO_GRAD.apply(undo, optimizer, self._restart_after)
        Patch.STEP.apply(undo, optimizer, self._step)

    def _partition_grads(self, original: Callable[..., Any], parameters: list[Parameter], shards: list[Any]) -> Any:
        optimizer, buffers = self._optimizer, []
        micro_step = optimizer.micro_step_id
        for parameter in parameters if self._touches_grad else ():
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
        try:
            for adds in (False, True):
                chosen = [i for i, parameter in enumerate(parameters) if (parameter.ds_id in self._complete) is adds]
                if chosen:
                    optimizer.micro_step_id = int(adds)
                    buffers += original([parameters[i] for i in chosen], [shards[i] for i in chosen])
        finally:
            optimizer.micro_step_id = micro_step
        # An offloaded optimizer gets only what is written in the step's last backward.
        is_complete = not optimizer.offload_optimizer or is_at_boundary(self._optimizer)
        self._complete.update({parameter.ds_id: is_complete for parameter in parameters})
        return buffers

    def _epilogue(self, original: Callable[[], None]) -> None:
        original()
        if is_at_boundary(self._optimizer):
            self._fill_with_zeros()

    def _fill_with_zeros(self) -> None:
        if missing := [parameter for parameter in self._trained if not self._complete.get(parameter.ds_id)]:
            with self._streams.reducing():
                for parameter in missing:
                    shard = torch.zeros(parameter.partition_numel(), dtype=parameter.dtype, device=engines.device())
                    self._optimizer.partition_grads([parameter], [shard])
            self._streams.finish_reductions()
            self._streams.end_reduction()

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._complete:
            self._fill_with_zeros()  # With unmanaged accumulation, no backward is known to be the last.
        return self._restart_after(original, *args, **kwargs)

    def _restart_after(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._complete.clear()
        return result


def drop_references(engine: Engine, offload: Offload) -> None:
    """Removes what keeps a destroyed engine alive on releases before 0.20."""
    if not hasattr(offload, "_has_fwd_stack_entry") and offload.module in FWD_MODULE_STACK:
        FWD_MODULE_STACK.remove(offload.module)
    for name in ("module_forward_pre_hook", "module_forward_post_hook"):
        if handle := getattr(engine, name, None):
            handle.remove()
    before = _torch.forward_hooks(offload.module)[0]
    if not hasattr(offload, "fwd_pre_hook"):
        for key in [key for key, hook in before.items() if engines.is_stock_hook(hook)]:
            del before[key]
    for parameter in offload.module.parameters():
        if getattr(parameter, "_z3_optimizer", None) is engine.optimizer:
            parameter._z3_optimizer = None
