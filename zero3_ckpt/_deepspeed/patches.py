"""Everything that the patch changes.

For the process, `install()` wraps `DeepSpeedEngine.__init__`, and registers a torch hook that refuses
`nn.DataParallel`. For the thread that drives an engine, `_threads.py` turns autograd's device threads off.

On each engine's own objects, until the engine is destroyed:
- the methods in `Patch` are wrapped;
- each module's four DeepSpeed hooks are replaced with two, and its parameter table reports reads (`hooks.py`);
- each trained parameter gets gradient hooks, and DeepSpeed's hooks on leaf modules are removed (`buckets.py`).
"""

from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum
from typing import Any

from zero3_ckpt._wrapping import wrap

COORDINATOR_PRIVATE = "_PartitionedParameterCoordinator__"
OPTIMIZER_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"


class Patch(Enum):
    """A wrapped method: whose it is, and its name."""

    # Cleans up after a KeyboardInterrupt, for which torch runs no hook.
    FORWARD = "engine", "forward"
    # Follow the phase of backward, and scale the loss exactly once.
    BACKWARD = "engine", "backward"
    FLUSH = "engine", "allreduce_gradients"
    SCALE_OUTPUT_GRADIENT = "engine", "_backward_prologue_per_tensor"  # It exists from 0.18.3.
    # Learn that the user means to discard gradients.
    ENGINE_ZERO_GRAD = "engine", "zero_grad"
    MODEL_ZERO_GRAD = "model", "zero_grad"
    CLIENT_ZERO_GRAD = "client optimizer", "zero_grad"
    # Serves the ranks whose sequences are longer. It is wrapped only for uneven ranks, on a model that has it.
    GENERATE = "model", "generate"

    # Put each gradient into the reduce bucket once, at a point on which ranks agree.
    REDUCE = "optimizer", "reduce_ready_partitions_and_remove_grads"
    REDUCE_BUCKET = "optimizer", OPTIMIZER_PRIVATE + "reduce_and_partition_ipg_grads"
    EPILOGUE = "optimizer", "independent_gradient_partition_epilogue"
    ZERO_GRAD = "optimizer", "zero_grad"
    # Compares the ranks' digests before any weight changes.
    STEP = "optimizer", "step"
    # These two are wrapped only on the releases that `legacy.py` names.
    PARTITION_GRADIENTS = "optimizer", "partition_grads"
    REDUCE_SCATTER = "optimizer", OPTIMIZER_PRIVATE + "avg_scatter_grads"

    # Replaces DeepSpeed's hooks again after generation code has put them back.
    REGISTER_HOOKS = "offload", "_register_deepspeed_module"
    # Undoes all of this.
    DESTROY = "offload", "destroy"

    # Does nothing, so DeepSpeed records no trace and prefetches nothing.
    RESTART_TRACE = "coordinator", "reset_step"
    # Finish the schedule's gathers before DeepSpeed or the user touches those weights.
    RELEASE_ALL = "offload", "partition_all_parameters"
    GATHER = "parameter", "all_gather"
    PARTITION = "parameter", "partition"

    def __init__(self, owner: str, method: str) -> None:
        self.owner, self.method = owner, method

    def apply(self, undo: ExitStack, target: Any, wrapper: Callable[..., Any]) -> None:
        """Routes the target's method to `wrapper(original, ...)` until `undo` is closed."""
        wrap(undo, target, self.method, wrapper)
