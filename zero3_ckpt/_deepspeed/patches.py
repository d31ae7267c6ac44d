"""The methods of DeepSpeed and torch that the patch wraps. `docs/how-it-works.md` lists its other changes."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum
from typing import Any

from zero3_ckpt._wrapping import wrap

REDUCE_BUCKET = "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads"


class Patch(Enum):
    """A wrapped method: whose it is, and its name."""

    # Notes which engine is calling, and cleans up after a KeyboardInterrupt, for which torch runs no hook.
    FORWARD = "engine", "forward"
    # Skip DeepSpeed's two loops over every module. They exist from 0.16.5.
    FORWARD_PROLOGUE = "engine", "_forward_prologue"
    FORWARD_EPILOGUE = "engine", "_forward_epilogue"
    # Follow the phase of backward, and scale the loss exactly once.
    BACKWARD = "engine", "backward"
    FLUSH = "engine", "allreduce_gradients"
    SCALE_OUTPUT_GRADIENT = "engine", "_backward_prologue_per_tensor"  # It exists from 0.18.3.
    # Lets another engine's backward pass through a frozen engine that has no optimizer. It is wrapped from 0.18.3.
    BACKWARD_PROLOGUE = "engine", "_backward_prologue"
    # Learn whether the user means to keep gradients or to discard them.
    ENGINE_STEP = "engine", "step"
    ENGINE_ZERO_GRAD = "engine", "zero_grad"
    MODEL_ZERO_GRAD = "model", "zero_grad"
    CLIENT_ZERO_GRAD = "client optimizer", "zero_grad"
    # Releases what was kept, since the shards are about to change.
    LOAD = "engine", "load_checkpoint"
    # Keeps DeepSpeed's own writes to released parameters from being reported as lost.
    LOAD_MODULE = "engine", "load_module_state_dict"
    # Serves the ranks whose sequences are longer. It is wrapped only for uneven ranks, on a model that has it.
    GENERATE = "model", "generate"

    # Reduce each gradient at a point on which ranks agree.
    REDUCE = "optimizer", "reduce_ready_partitions_and_remove_grads"
    EPILOGUE = "optimizer", "independent_gradient_partition_epilogue"
    ZERO_GRAD = "optimizer", "zero_grad"
    # Compares the ranks' digests before any weight changes.
    STEP = "optimizer", "step"
    # Takes the norm of many shards at once.
    GRADIENT_NORM = "optimizer", "get_grad_norm_direct"
    # This is wrapped only on the releases that `legacy.py` names.
    PARTITION_GRADIENTS = "optimizer", "partition_grads"

    # Replaces DeepSpeed's hooks again after generation code has put them back.
    REGISTER_HOOKS = "offload", "_register_deepspeed_module"
    # Undoes all of the engine's changes.
    DESTROY = "offload", "destroy"

    # Does nothing, so DeepSpeed records no trace and prefetches nothing.
    RESTART_TRACE = "coordinator", "reset_step"
    # Finish the schedule's gathers before DeepSpeed or the user touches those weights, and make edits last.
    RELEASE_ALL = "offload", "partition_all_parameters"
    GATHER = "parameter", "all_gather"
    PARTITION = "parameter", "partition"

    def __init__(self, owner: str, method: str) -> None:
        self.owner, self.method = owner, method

    def apply(self, undo: ExitStack, target: Any, wrapper: Callable[..., Any]) -> None:
        """Routes the target's method to `wrapper(original, ...)` until `undo` is closed."""
        wrap(undo, target, self.method, wrapper, compiles_inside=self is Patch.FORWARD)
