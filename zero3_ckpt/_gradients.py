"""Gets every gradient to the optimizer exactly once, and none from a backward that raised."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from zero3_ckpt._errors import Zero3CkptWarning
from zero3_ckpt._graph import Sums
from zero3_ckpt._internals import buckets, zero
from zero3_ckpt._wrapping import wrap


class Gradients:
    def __init__(self, undo: ExitStack, optimizer: zero.Optimizer, on_arrival: Callable[[nn.Parameter], None]) -> None:
        self._optimizer, self._on_arrival = optimizer, on_arrival
        self._buckets = buckets.Buckets(undo, optimizer)
        self._trained = set(self._buckets.trained)
        self._in_leaves = set(filter(buckets.in_leaf_module, self._trained))
        self.unflushed = False  # some have arrived since DeepSpeed last finished a backward
        self.just_failed = False  # the latest backward raised, and nothing has been discarded since
        self.step_had_failure = False
        self._step_has_gradients = self._step_had_gradients = self._was_unflushed = False
        self._arrived: dict[nn.Parameter, int] = {}  # in this backward, and how often each entered the bucket
        for parameter in self._buckets.trained:
            hook = unserializable_hook(partial(self._arriving, parameter))
            undo.callback(parameter.register_hook(hook).remove)
        wrap(undo, optimizer, buckets.REDUCE, self._reduce)
        wrap(undo, optimizer, buckets.EPILOGUE, self._epilogue)
        wrap(undo, optimizer, "zero_grad", self._zero_grad)

    def may_split(self, parameter: nn.Parameter) -> bool:
        return parameter in self._trained and self._buckets.may_split(parameter)

    def call_closed(self, parameters: list[nn.Parameter], gradients: Sums) -> None:
        """Reduces a call's own gradients. What a call did not use is zero, since it may have been on another rank."""
        if not gradients and not self._in_leaves:
            return
        with torch.no_grad():
            for parameter in parameters:
                if parameter in gradients or parameter in self._in_leaves:
                    self._add(parameter, gradients.pop(parameter, None))
                    getattr(self._optimizer, buckets.REDUCE)(parameter)

    def backward_began(self) -> None:
        self._arrived, self.just_failed = {}, False
        self._step_had_gradients, self._was_unflushed = self._step_has_gradients, self.unflushed

    def backward_failed(self) -> None:
        self._buckets.leave_backward()
        self.just_failed = self.step_had_failure = True
        if not self._arrived:
            return
        separable = not self._was_unflushed and all(
            entries == 0 or (entries == 1 and self._buckets.contains(parameter))
            for parameter, entries in self._arrived.items()
        )
        self._buckets.drop()
        if not self._step_had_gradients:
            self._optimizer.zero_grad()
        elif not separable:
            warnings.warn(
                "A backward raised after some of its gradients had been added to those of earlier micro-batches. "
                "Call engine.zero_grad() to discard them all, or this step will use part of the failed batch.",
                Zero3CkptWarning,
                stacklevel=1,
            )
        self.unflushed = False

    def stepped(self) -> None:
        self._step_has_gradients = self.just_failed = self.step_had_failure = False

    def _add(self, parameter: nn.Parameter, gradient: Tensor | None) -> None:
        if gradient is None:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        elif parameter.grad is None:
            # A copy: it may be some activation's gradient as well, and DeepSpeed divides it in place.
            parameter.grad = gradient.clone(memory_format=torch.contiguous_format)
        else:
            self._buckets.before_adding_in_place()
            parameter.grad.add_(gradient)

    def _arriving(self, parameter: nn.Parameter, gradient: Tensor | None) -> None:
        if gradient is not None:
            self._on_arrival(parameter)
            self._arrived.setdefault(parameter, 0)
            if parameter.grad is not None:
                self._buckets.before_adding_in_place()

    def _reduce(self, reduce: Callable[[nn.Parameter], None], parameter: nn.Parameter) -> None:
        if parameter.grad is None:
            return
        if (
            self.unflushed
            and (self._was_unflushed or self._arrived.get(parameter))
            and self._buckets.contains(parameter)
        ):
            self._buckets.after_adding_in_place()  # the sum is in the bucket already
            return
        self.unflushed = self._step_has_gradients = True
        self._arrived[parameter] = self._arrived.get(parameter, 0) + 1
        reduce(parameter)

    def _epilogue(self, epilogue: Callable[[], None]) -> None:
        epilogue()
        self.unflushed = False

    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._buckets.is_empty():
            self._buckets.drop()  # stock leaves them listed without a gradient, and crashes
        zero_grad(*args, **kwargs)
        self._step_has_gradients = self.unflushed = self.just_failed = False
