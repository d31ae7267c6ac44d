"""The module hooks that take the place of DeepSpeed's."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zero3_ckpt._calls import Calls
from zero3_ckpt._internals import autograd, zero
from zero3_ckpt._internals.shards import Shards
from zero3_ckpt._tensors import Alias, find_tensors


class ModuleHooks:
    def __init__(
        self,
        undo: ExitStack,
        offload: zero.Offload,
        shards: Shards,
        calls: Calls,
        on_start: Callable[[], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._offload, self._shards, self._calls = offload, shards, calls
        self._on_start, self._on_failure = on_start, on_failure
        self._being_handled: list[BaseException | None] = []  # when each running forward began
        self._adopt()
        zero.after_hooks_return(undo, offload, self._adopt)
        zero.intercept_reads(undo, offload.module, calls.read)

    def unwind(self, depth: int = 0) -> None:
        """Ends forwards whose hooks never ran, as after a KeyboardInterrupt."""
        while len(self._calls.frames) > depth:
            self._leave(None)

    def _adopt(self) -> None:
        self._shards.trace.forget()
        for module, stock in zero.stock_hooks(self._offload).items():
            if stock.is_complete():
                stock_hook = autograd.forward_hooks(module)[1][stock.after[0].id]
                autograd.replace_forward_hooks(module, stock.before[0], stock.after[0], *self._hooks(stock_hook))
                for handle in stock.before[1:] + stock.after[1:] + stock.backward:
                    handle.remove()
                vars(module)["ds_grads_remaining"] = 0

    def _hooks(self, stock_hook: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Closures, because copying a model would copy a bound method's whole engine."""

        @torch.compiler.disable
        def before(module: nn.Module, *inputs: Any) -> None:
            if not self._calls.frames:
                self._on_start()
            zero.module_stack().append(module)
            self._being_handled.append(sys.exc_info()[1])
            self._calls.enter(module, inputs)
            if module is self._offload.module:
                self._shards.start_prefetch()

        @torch.compiler.disable
        def after(module: nn.Module, args: Any, output: Any) -> Any:
            frames = self._calls.frames
            if not any(frame.module is module for frame in reversed(frames)):
                return None  # an earlier hook raised, so `before` never ran
            while frames[-1].module is not module:
                self._leave(None)
            if sys.exc_info()[1] is not self._being_handled[-1]:
                self._leave(None)
                self._on_failure()
                return None
            return self._returned(module, stock_hook, output)

        return before, after

    def _leave(self, outputs: list[torch.Tensor] | None) -> None:
        self._being_handled.pop()
        zero.module_stack().pop()
        self._calls.leave(outputs)

    def _returned(self, module: nn.Module, stock_hook: Callable[..., Any], output: Any) -> Any:
        # Generation returns every layer's cache from every layer, so search deep only where backward needs it.
        depth = 4 if self._calls.frames[-1].calls and torch.is_grad_enabled() else 1
        tensors = find_tensors(output, depth)
        returned = [tensor for tensor in tensors if zero.stands_for_parameter(tensor)]
        # Stock aliases every output. A returned parameter needs that to keep its data, a leaf to be taken by
        # engine.backward, and the model's outputs so that DeepSpeed's hook on one does not scale another's path.
        if returned or any(t.requires_grad and (t.is_leaf or module is self._offload.module) for t in tensors):
            output = zero.map_tensors(Alias.apply, output)
            tensors = find_tensors(output, depth)
        if returned:
            self._shards.hand_over(module, stock_hook, returned)
        self._leave(tensors)
        return output
