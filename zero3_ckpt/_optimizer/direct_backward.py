"""Divides a `loss.backward()` by the accumulation steps at the loss, as `engine.backward(loss)` does.

DeepSpeed divides the gradient where it passes an engine's outputs. That misses each part of the graph that goes around
them, such as a loss on features that a hook took. And where one engine feeds another, it divides twice. If the engines
in a graph accumulate over different numbers of steps, no division of the loss is right for all, so each divides the
gradients of its own parameters. A backward that passes no engine's output is left as it is.
"""

import inspect
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from deepspeed.runtime import engine as engine_module
from deepspeed.runtime.base_optimizer import ZeROOptimizer
from torch import Tensor, nn

from zero3_ckpt._compat import engines, module_tree, releases, torch_internals
from zero3_ckpt._core.calls.tensors import find_tensors
from zero3_ckpt._patches import Shared, patch

_MARK = "zero3_ckpt.engine_output"  # The key in the metadata of each node that made an engine's output.


class _Mark(NamedTuple):
    """What a later backward needs to know of the engine."""

    steps: int
    is_patched: bool
    model: weakref.ref[nn.Module]


class _Running:
    """Counts the backwards in this process whose loss has been divided. Their hooks may run on any thread."""

    divided_backwards = 0


def divide_at_the_loss(undo: ExitStack, engine: engines.Engine) -> None:
    """The patches concern every engine, since one graph may pass several. They last while one needs them."""
    if not releases.supports_loss_backward(engine):
        return
    if engine.gradient_accumulation_steps() > 1:
        _PATCHES.share(undo)
        return
    # `undo` is emptied into another stack once the engine is patched, so what comes later needs one of its own.
    later = undo.enter_context(ExitStack())

    def set_batch_size(set_size: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        set_size(*args, **kwargs)  # This changes the number of accumulation steps.
        _PATCHES.share(later)

    patch(undo, engine, "engine.set_train_batch_size", set_batch_size)


def _patch(undo: ExitStack) -> None:
    patch(undo, engine_module, "deepspeed.register_output_backward_hooks", _mark_outputs)
    patch(undo, torch.autograd, "autograd.backward", _backward)


_PATCHES = Shared(_patch)


def _mark_outputs(register: Callable[..., Any], outputs: Any, preprocess_per_tensor_fn: Any, **options: Any) -> Any:
    """Every engine's forward ends here, and hands over its method that divides an output's gradient."""
    engine = getattr(inspect.unwrap(preprocess_per_tensor_fn, stop=inspect.ismethod), "__self__", None)
    if engine is not None and isinstance(engine.optimizer, ZeROOptimizer):
        mark = _Mark(engine.gradient_accumulation_steps(), hasattr(engine, "_zero3_ckpt"), weakref.ref(engine.module))
        for output in find_tensors(outputs, objects_deep=0):  # DeepSpeed too looks only into containers.
            node: torch_internals.Node = output.grad_fn
            if node is not None:
                node.metadata[_MARK] = mark

    def divide(gradient: Any) -> Any:
        return gradient if _Running.divided_backwards else preprocess_per_tensor_fn(gradient)

    return register(outputs, preprocess_per_tensor_fn=divide, **options)


def _is_called_by_an_engine() -> bool:
    """`engine.backward` has divided its loss already."""
    callers = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
    return any(code.co_filename == engine_module.__file__ and code.co_name == "backward" for code in callers)


def _backward(backward: Callable[..., None], tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
    if torch_internals.in_backward() or _is_called_by_an_engine():
        return backward(tensors, grad_tensors, *args, **kwargs)
    roots = list(tensors) if isinstance(tensors, tuple | list) else [tensors]
    marks = _marks_behind(roots)
    counts = {mark.steps for mark in marks}
    if counts == {1} or not any(mark.is_patched for mark in marks):
        return backward(tensors, grad_tensors, *args, **kwargs)
    if grad_tensors is None:
        grad_tensors = [None] * len(roots)
    elif isinstance(grad_tensors, Tensor):
        grad_tensors = [grad_tensors]
    with ExitStack() as undo:
        if len(counts) == 1:
            (steps,) = counts
            grad_tensors = [_divided(root, gradient, steps) for root, gradient in zip(roots, grad_tensors, strict=True)]
        else:
            _divide_at_the_parameters(undo, marks)
        _Running.divided_backwards += 1
        try:
            return backward(roots, grad_tensors, *args, **kwargs)
        finally:
            _Running.divided_backwards -= 1


def _divide_at_the_parameters(undo: ExitStack, marks: list[_Mark]) -> None:
    """A parameter that engines share goes by the one nearest to the loss."""
    steps_of: dict[nn.Parameter, int] = {}
    for mark in marks:
        if (model := mark.model()) is not None:
            steps_of = dict.fromkeys(module_tree.parameters(model), mark.steps) | steps_of
    for parameter, steps in steps_of.items():
        if parameter.requires_grad and steps > 1:
            undo.enter_context(parameter.register_hook(partial(_divide, steps)))


def _divide(steps: int, gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient / steps


def _divided(root: Tensor, gradient: Tensor | None, steps: int) -> Tensor | None:
    if gradient is not None:
        return gradient / steps
    return torch.ones_like(root) / steps if root.numel() == 1 else None  # torch refuses any other root itself.


def _marks_behind(roots: list[Any]) -> list[_Mark]:
    pending: list[torch_internals.Node] = [root.grad_fn for root in roots if isinstance(root, Tensor)]
    seen = {None}
    marks = []
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if _MARK in node.metadata:
                marks.append(node.metadata[_MARK])
    return marks
