"""What some DeepSpeed releases lack or get wrong. Each is recognised by its code, not by its version number."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.engines import Engine, Offload, Optimizer
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._deepspeed.streams import Streams
from zero3_ckpt._wrapping import wrap

Parameter = Any


def bucket_contents(optimizer: Optimizer) -> list[list[Parameter]]:
    """The parameters in each reduce bucket. Before 0.17 there is one bucket, and since then one for each dtype."""
    if hasattr(optimizer, "ipg_buckets"):
        return [bucket.params for bucket in optimizer.ipg_buckets.values()]
    return [optimizer.params_in_ipg_bucket]


def bucket_being_reduced(optimizer: Optimizer, *args: Any, **kwargs: Any) -> list[Parameter]:
    """The contents of the bucket that `Patch.REDUCE_BUCKET` reduces when it gets these arguments."""
    if hasattr(optimizer, "ipg_buckets"):
        return optimizer.ipg_buckets[args[0] if args else kwargs["communication_data_type"]].params
    return optimizer.params_in_ipg_bucket


def supports_loss_backward(engine: Engine) -> bool:
    """From 0.18.3, hooks on the engine's outputs scale and finish a `loss.backward()`."""
    return hasattr(engine, Patch.SCALE_OUTPUT_GRADIENT.method)


def scales_only_at_outputs(engine: Engine) -> bool:
    """0.18.3 to 0.19.5 divide by the accumulation steps at the engine's outputs, and miss any other path."""
    return supports_loss_backward(engine) and not hasattr(engine_module, "_ENGINE_BACKWARD_GRAPH_TRACKER")


def repair_optimizer(undo: ExitStack, optimizer: Optimizer, streams: Streams, trained: list[Parameter]) -> None:
    if not hasattr(optimizer, "_fill_missing_grad_partitions"):
        _Accumulation(undo, optimizer, streams, trained)
    is_staged = getattr(sys.modules.get("deepspeed.comm.torch"), "_needs_cpu_staging", None)
    if is_staged and is_staged(torch.empty(0, device=engines.device()), optimizer.dp_process_group):
        Patch.REDUCE_SCATTER.apply(undo, optimizer, _reduce_from_a_copy)


def _reduce_from_a_copy(scatter_gradients: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keeps 0.20.3 from losing a GPU's reduction over gloo.

    It copies the tensors to the CPU and back. The output is a slice of the input, and the input is copied back last.
    """

    def reduce_scatter(original: Callable[..., Any], output: Any, tensor: Any, **options: Any) -> Any:
        return original(output, tensor.clone(), **options)

    with ExitStack() as undo:
        wrap(undo, comm, "reduce_scatter_fn", reduce_scatter)
        return scatter_gradients(*args, **kwargs)


class _Accumulation:
    """Before 0.20, a reduced gradient overwrites its shard all through a step's first backward, and adds later.

    That loses the first of two gradients, and leaves the last step's in a parameter that gets none.
    Here each parameter's first gradient of a step overwrites, and a missing one is zero.
    """

    def __init__(self, undo: ExitStack, optimizer: Optimizer, streams: Streams, trained: list[Parameter]) -> None:
        self._optimizer, self._streams, self._trained = optimizer, streams, trained
        # For the id of each parameter written in this step: whether the optimizer will see all of its gradient.
        self._complete: dict[int, bool] = {}
        Patch.PARTITION_GRADIENTS.apply(undo, optimizer, self._partition_grads)
        Patch.EPILOGUE.apply(undo, optimizer, self._epilogue)
        Patch.ZERO_GRAD.apply(undo, optimizer, self._restart_after)
        Patch.STEP.apply(undo, optimizer, self._step)

    def _at_boundary(self) -> bool:
        boundary = self._optimizer.is_gradient_accumulation_boundary
        return bool(boundary() if callable(boundary) else boundary)

    def _partition_grads(self, original: Callable[..., Any], parameters: list[Parameter], shards: list[Any]) -> Any:
        optimizer, buffers = self._optimizer, []
        micro_step = optimizer.micro_step_id
        try:
            for adds in (False, True):
                chosen = [i for i, parameter in enumerate(parameters) if (parameter.ds_id in self._complete) is adds]
                if chosen:
                    optimizer.micro_step_id = int(adds)
                    buffers += original([parameters[i] for i in chosen], [shards[i] for i in chosen])
        finally:
            optimizer.micro_step_id = micro_step
        # An offloaded optimizer gets only what is written in the step's last backward.
        is_complete = not optimizer.offload_optimizer or self._at_boundary()
        self._complete.update({parameter.ds_id: is_complete for parameter in parameters})
        return buffers

    def _epilogue(self, original: Callable[[], None]) -> None:
        original()
        if self._at_boundary():
            self._fill_with_zeros()

    def _fill_with_zeros(self) -> None:
        if missing := [parameter for parameter in self._trained if not self._complete.get(parameter.ds_id)]:
            with self._streams.writing_gradient_shards():
                for parameter in missing:
                    parameter.grad = torch.empty_like(parameter)  # Some releases touch it before they clear it.
                    shard = torch.zeros(parameter.partition_numel(), dtype=parameter.dtype, device=engines.device())
                    self._optimizer.partition_grads([parameter], [shard])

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
