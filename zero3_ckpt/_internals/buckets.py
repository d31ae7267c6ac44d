"""DeepSpeed's private names for reducing gradients, and what older releases lack there."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import engine as engine_module

from zero3_ckpt._internals import autograd, zero
from zero3_ckpt._wrapping import wrap

Parameter = Any  # an nn.Parameter with DeepSpeed's attributes
REDUCE = "reduce_ready_partitions_and_remove_grads"
EPILOGUE = "independent_gradient_partition_epilogue"
_SCATTER = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
SCALE_OUTPUT_GRADIENT = "_backward_prologue_per_tensor"  # from 0.18.3, which added loss.backward()


def missing_attributes(optimizer: zero.Optimizer) -> list[str]:
    bucket = "ipg_buckets" if hasattr(optimizer, "ipg_buckets") else "params_in_ipg_bucket"
    wanted = (bucket, "fp16_groups", "_leaf_module_hooks", "reduce_and_partition_stream", "micro_step_id", _SCATTER)
    return [name for name in wanted if not hasattr(optimizer, name)]


def scales_only_at_outputs(engine: zero.Engine) -> bool:
    """0.18.3 to 0.19.5 divide by the accumulation steps at the engine's outputs, and miss any other path."""
    return hasattr(engine, SCALE_OUTPUT_GRADIENT) and not hasattr(engine_module, "_ENGINE_BACKWARD_GRAPH_TRACKER")


def needs_loss_scaling(optimizer: zero.Optimizer) -> bool:
    scaler = getattr(optimizer, "torch_autocast_gradscaler", None)
    return bool(optimizer.custom_loss_scaler or optimizer.loss_scale != 1 or scaler)


def reduces_after_backward(engine: zero.Engine) -> bool:
    return bool(engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt)


def in_leaf_module(parameter: Parameter) -> bool:
    return hasattr(parameter, "ds_z3_leaf_module")


def contents(optimizer: zero.Optimizer) -> list[list[Parameter]]:
    """The parameters in each reduce bucket. From 0.17 there is one for each dtype."""
    if hasattr(optimizer, "ipg_buckets"):
        return [bucket.params for bucket in optimizer.ipg_buckets.values()]
    return [optimizer.params_in_ipg_bucket]


def _reduce_from_a_copy(scatter_gradients: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For gloo, 0.20.3 moves a GPU's tensors to the CPU and back. The input returns last, over the result within it."""

    def reduce_scatter(original: Callable[..., Any], output: Any, tensor: Any, **options: Any) -> Any:
        return original(output, tensor.clone(), **options)

    with ExitStack() as undo:
        wrap(undo, comm, "reduce_scatter_fn", reduce_scatter)
        return scatter_gradients(*args, **kwargs)


class Buckets:
    def __init__(self, undo: ExitStack, optimizer: zero.Optimizer) -> None:
        self._optimizer = optimizer
        self.trained: list[Parameter] = [p for group in optimizer.fp16_groups for p in group if p.requires_grad]
        # These need an input with a gradient, and one call. Each call's end takes their place.
        for handle in optimizer._leaf_module_hooks:
            handle.remove()
        if not hasattr(optimizer, "_fill_missing_grad_partitions"):
            _Accumulation(undo, optimizer, self.trained)
        if get_accelerator().device_name() != "cpu" and torch.distributed.get_backend() == "gloo":
            wrap(undo, optimizer, _SCATTER, _reduce_from_a_copy)

    def may_split(self, parameter: Parameter) -> bool:
        """Whether parts of the gradient can be reduced apart. Users' hooks and Muon need the whole."""
        expected_hooks = 1 if in_leaf_module(parameter) else 2  # ours, and DeepSpeed's
        return (
            not parameter.ds_persist
            and autograd.hook_count(parameter) <= expected_hooks
            and not getattr(self._optimizer, "use_muon", False)
        )

    def contains(self, parameter: Parameter) -> bool:
        return any(id(parameter) in map(id, bucket) for bucket in contents(self._optimizer))

    def is_empty(self) -> bool:
        return not any(contents(self._optimizer))

    def drop(self) -> None:
        self.before_adding_in_place()
        for parameter in self.trained:
            parameter.grad = None
        for bucket in contents(self._optimizer):
            bucket.clear()
        for bucket in getattr(self._optimizer, "ipg_buckets", {}).values():
            bucket.elements = 0

    def before_adding_in_place(self) -> None:
        """The copy into the bucket runs on a side stream."""
        if not get_accelerator().resolves_data_dependency():
            get_accelerator().current_stream().wait_stream(self._optimizer.reduce_and_partition_stream)

    def after_adding_in_place(self) -> None:
        """So does the reduction."""
        if not get_accelerator().resolves_data_dependency():
            self._optimizer.reduce_and_partition_stream.wait_stream(get_accelerator().current_stream())

    def leave_backward(self) -> None:
        """A backward that raised never counts itself out."""
        for _ in range(getattr(self._optimizer, "_backward_active_depth", 0)):
            self._optimizer.exit_backward()


class _Accumulation:
    """Before 0.20, a reduced gradient overwrites its shard all through a step's first backward and adds later.

    That loses the first of two gradients, and leaves the last step's in a parameter that gets none.
    Here each parameter's first gradient of a step overwrites, and a missing one is zero.
    """

    def __init__(self, undo: ExitStack, optimizer: zero.Optimizer, trained: list[Parameter]) -> None:
        self._optimizer, self._trained = optimizer, trained
        # For each parameter written in this step: whether the optimizer will see all of it.
        self._complete: dict[Parameter, bool] = {}
        wrap(undo, optimizer, "partition_grads", self._partition_grads)
        wrap(undo, optimizer, EPILOGUE, self._epilogue)
        wrap(undo, optimizer, "zero_grad", self._restart_after)
        wrap(undo, optimizer, "step", self._step)

    def _at_boundary(self) -> bool:
        boundary = self._optimizer.is_gradient_accumulation_boundary
        return bool(boundary() if callable(boundary) else boundary)

    def _partition_grads(self, original: Callable[..., Any], parameters: list[Parameter], shards: list[Any]) -> Any:
        optimizer, buffers = self._optimizer, []
        micro_step = optimizer.micro_step_id
        try:
            for adds in (False, True):
                chosen = [i for i, parameter in enumerate(parameters) if (parameter in self._complete) is adds]
                if chosen:
                    optimizer.micro_step_id = int(adds)
                    buffers += original([parameters[i] for i in chosen], [shards[i] for i in chosen])
        finally:
            optimizer.micro_step_id = micro_step
        # An offloaded optimizer gets only what is written in the step's last backward.
        self._complete.update(dict.fromkeys(parameters, not optimizer.offload_optimizer or self._at_boundary()))
        return buffers

    def _epilogue(self, original: Callable[[], None]) -> None:
        original()
        if self._at_boundary():
            self._fill()

    def _fill(self) -> None:
        device = get_accelerator().current_device_name()
        missing = [parameter for parameter in self._trained if not self._complete.get(parameter)]
        for parameter in missing:
            parameter.grad = torch.zeros_like(parameter)  # some releases touch it before they clear it
            shard = torch.zeros(parameter.partition_numel(), dtype=parameter.dtype, device=device)
            self._optimizer.partition_grads([parameter], [shard])
        if missing and self._optimizer.offload_optimizer:
            get_accelerator().synchronize()  # the host is about to read the copies

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._complete:
            self._fill()  # with unmanaged accumulation, no backward is known to be the last
        return self._restart_after(original, *args, **kwargs)

    def _restart_after(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._complete.clear()
        return result
