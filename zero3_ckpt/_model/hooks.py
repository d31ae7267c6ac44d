"""The two hooks on each module that take the place of DeepSpeed's four."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from zero3_ckpt._compat import engines, torch_internals
from zero3_ckpt._compat.direct_calls import DirectCalls
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._model import linear
from zero3_ckpt._model.tables import Tables
from zero3_ckpt._patches import WRAPPER

Hook = Callable[..., Any]


class LoneCalls(Protocol):
    """Knows which outermost calls this rank makes without the others. `_access/` has the only one."""

    def is_alone(self, module: nn.Module) -> bool:
        """Call this before each of them."""

    def call_ended(self) -> None:
        """Call this after each of them."""


def connect(undo: ExitStack, state: ModelState, lone_calls: LoneCalls) -> tuple[Hook, Hook]:
    """Has the state hear of reads of its model's parameters, and returns the hooks to run before and after a module.

    The hooks are closures, because copying a model would copy a bound method's whole engine. Most modules are parts of
    a block whose call holds their weights already, and for those each hook returns as soon as it can. Even that is a
    good share of a generated token's time, so there the parts' hooks are skipped while their block runs.
    """
    linear.TORCH_LINEAR.share(undo)
    tables = Tables(undo, state)
    running = state.running
    streams = state.streams

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or not running or module not in running[-1].parts or module._external_params:
            enter(module, (args, kwargs))
        elif streams.exist:
            block = running[-1]
            if block.parts[module].owns_weights and (stream := streams.current()) != block.stream:
                state.forward.part_runs_on(stream)

    def after(module: nn.Module, args: Any, output: Any) -> Any:
        if is_dynamo_compiling() or not running:
            return leave(module, output)
        block = running[-1]
        part = block.parts.get(module)
        if part is None or block.module is module:
            return leave(module, output)
        if block.inner_exits is not None and part.has_weights:
            return state.forward.part_returned(block.inner_exits, module, part, args, output)
        return None

    @torch.compiler.disable
    def enter(module: nn.Module, inputs: Any) -> None:
        if state.lone_call is module:
            state.lone_call = None  # torch runs no hook after a KeyboardInterrupt.
        if state.lone_call is not None or not state.serves(module):
            return
        if not running and not torch_internals.in_backward():
            if lone_calls.is_alone(module):
                state.lone_call = module
                return
            # A module that was attached since the model settled is served by its guarded parameters until training.
            if torch.is_grad_enabled() or not state.prefetcher.cache.is_settled:
                tables.refresh()
        state.enter(module, inputs)
        call = running[-1]
        if call.group is not None and call.parts and state.forward.needs_no_part_hooks():
            if call.group.direct_calls is None or call.group.direct_calls.is_outdated():
                parts = [part for part in call.parts if not vars(part).get("_external_params")]
                call.group.direct_calls = DirectCalls(parts, before, after)
            call.direct_calls = call.group.direct_calls
            call.direct_calls.begin()

    @torch.compiler.disable
    def leave(module: nn.Module, output: Any) -> Any:
        output = state.leave(module, output)
        if not running:
            lone_calls.call_ended()
        return output

    for hook in (before, after):
        vars(hook)[WRAPPER] = True
    return before, after


def replace_stock_hooks(offload: engines.Offload, before: Hook, after: Hook) -> None:
    """The new hooks live under DeepSpeed's handles, so code that removes its hooks removes these."""
    for module, stock in engines.stock_hooks(offload).items():
        if stock.is_complete():
            torch_internals.replace_forward_hooks(module, stock.before[0], stock.after[0], before, after)
            for handle in stock.before[1:] + stock.after[1:] + stock.backward:
                handle.remove()
