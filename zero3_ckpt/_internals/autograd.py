"""torch's private names. `support.check` runs before this is imported."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils.hooks import RemovableHandle

Node = Any
ACCUMULATOR_NUMBER = 2**64 - 1  # AccumulateGrad nodes carry the highest number, so they run as soon as they can
NO_TASK = -1

next_number: Callable[[], int] = torch.autograd._get_sequence_nr
task_id: Callable[[], int] = torch._C._current_graph_task_id
current_node: Callable[[], Node] = torch._C._current_autograd_node
# False under autograd.grad and backward(inputs=...), which pick the gradients they want.
accumulates_everything: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def number(node: Node) -> int:
    return node._sequence_nr()


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def hook_count(parameter: nn.Parameter) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())


class _TaskEnd:
    """The engine calls this when a backward succeeds, and drops it uncalled when one raises."""

    def __init__(self, on_success: Callable[[], None], on_failure: Callable[[], None]) -> None:
        self.on_success, self.on_failure = on_success, on_failure
        self.succeeded = False

    def __call__(self) -> None:
        self.on_success()
        self.succeeded = True

    def __del__(self) -> None:
        if not self.succeeded:
            self.on_failure()


def at_task_end(on_success: Callable[[], None], on_failure: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(_TaskEnd(on_success, on_failure))


def in_non_reentrant_recomputation() -> bool:
    """Whether the innermost checkpoint around the caller is replaying its region. torch has no flag for it."""
    frame: FrameType | None = sys._getframe()
    source = torch.utils.checkpoint.CheckpointFunction.backward.__code__.co_filename
    while frame is not None and frame.f_code.co_filename != source:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "recompute_fn" and torch.is_grad_enabled()


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before and after the module, by handle id."""
    return module._forward_pre_hooks, module._forward_hooks


def replace_forward_hooks(
    module: nn.Module,
    pre: RemovableHandle,
    post: RemovableHandle,
    before: Callable[..., Any],
    after: Callable[..., Any],
) -> None:
    """Swaps two hooks under their handles, which keeps their place among the user's hooks."""
    module._forward_pre_hooks[pre.id] = before
    module._forward_hooks[post.id] = after
    module._forward_pre_hooks_with_kwargs[pre.id] = True
    module._forward_hooks_always_called[post.id] = True
