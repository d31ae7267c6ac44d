"""Repairs the accumulation of gradients on DeepSpeed releases before 0.20."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from zero3_ckpt._compat import engines
from zero3_ckpt._compat.engines import Optimizer, Parameter
from zero3_ckpt._compat.releases import is_at_boundary
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._patches import patch


class Accumulation:
    """Before 0.20, a reduced gradient overwrites its shard all through a step's first backward, and adds later.

    That loses the first of two gradients, and leaves the last step's in a parameter that gets none.
    Here each parameter's first gradient of a step overwrites, and a missing one is zero.
    """

    def __init__(self, undo: ExitStack, optimizer: Optimizer, streams: Streams) -> None:
        self._optimizer = optimizer
        self._streams = streams
        self._trained = engines.trained_parameters(optimizer)
        self._touches_grad = streams.exist and not hasattr(optimizer, "ipg_buckets")  # Even if it is None.
        # For the id of each parameter written in this step: whether the optimizer will see all of its gradient.
        self._complete: dict[int, bool] = {}
        patch(undo, optimizer, "optimizer.partition_grads", self._partition_grads)

    def _partition_grads(self, original: Callable[..., Any], parameters: list[Parameter], shards: list[Any]) -> Any:
        optimizer = self._optimizer
        buffers = []
        micro_step = optimizer.micro_step_id
        if self._touches_grad:
            for parameter in parameters:
                if parameter.grad is None:
                    parameter.grad = _empty_like(parameter)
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

    def finish(self, epilogue: Callable[[], None]) -> None:
        """Ends a backward."""
        epilogue()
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

    def step(self, take_step: Callable[[], Any]) -> Any:
        if self._complete:
            self._fill_with_zeros()  # With unmanaged accumulation, no backward is known to be the last.
        result = take_step()
        self.restart()
        return result

    def restart(self) -> None:
        self._complete.clear()


@outside_modes
def _empty_like(parameter: Parameter) -> torch.Tensor:
    """It has the shape of the parameter's own data, which is empty while it is released."""
    return torch.empty_like(parameter)
