"""The two hooks on each module that take the place of DeepSpeed's four."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._lifetime.forward import ForwardCalls
from zero3_ckpt._lifetime.records import Call
from zero3_ckpt._lifetime.tensors import find_tensors, with_aliases
from zero3_ckpt._weights import is_sharded

Hook = Callable[..., Any]


def replace_stock_hooks(offload: engines.Offload, before: Hook, after: Hook) -> None:
    """The new hooks live under DeepSpeed's handles, so code that removes its hooks removes these."""
    for module, stock in engines.stock_hooks(offload).items():
        if stock.is_complete():
            _torch.replace_forward_hooks(module, stock.before[0], stock.after[0], before, after)
            for handle in stock.before[1:] + stock.after[1:] + stock.backward:
                handle.remove()


def make_hooks(
    model: nn.Module,
    calls: ForwardCalls,
    current_stream: Callable[[], Any] | None,
    enter: Callable[[nn.Module, Any], None],
    returned: Callable[[bool], None],
) -> tuple[Hook, Hook]:
    """`returned` hears of the outermost call's end, and whether it raised.

    The hooks are closures, because copying a model would copy a bound method's whole engine. Most modules are parts of
    a block, and for those each hook returns as soon as it can.
    """
    running, enter = calls.running, torch.compiler.disable(enter)

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and running and module in running[-1].parts and not module._external_params:
            call = running[-1]
            if current_stream and call.parts[module].owns_weights and (stream := current_stream()) != call.stream:
                calls.part_runs_on(stream)
        else:
            enter(module, (args, kwargs))

    def after(module: nn.Module, args: Any, output: Any) -> Any:
        if not is_dynamo_compiling() and running and module in running[-1].parts and running[-1].module is not module:
            call = running[-1]
            if call.inner_exits is not None and call.parts[module].has_weights:
                return calls.part_returned(call.inner_exits, module, call.parts[module], args, output)
            return None
        return leave(module, output)

    @torch.compiler.disable
    def leave(module: nn.Module, output: Any) -> Any:
        if not running or running[-1].module is not module:
            if not any(call.module is module for call in running):
                return None  # An earlier hook raised, or the call is another engine's.
            while running[-1].module is not module:
                calls.leave(None)
        call = running[-1]
        has_raised = sys.exc_info()[1] is not call.handled_error
        if has_raised or not (call.snapshots or call.gathered_by_user or call.recomputed or call.caller is None):
            calls.leave(None)
        else:
            output, tensors = _with_aliases(calls, call, output, is_root=module is model)
            calls.leave(tensors)
        if call.is_tail:
            return leave(module, output)
        if not running:
            returned(has_raised)
        elif not has_raised:
            calls.child_returned(call)
        return None if has_raised else output

    for hook in (before, after):
        vars(hook)["_zero3_ckpt_wrapper"] = True
    return before, after


def _with_aliases(calls: ForwardCalls, call: Call, output: Any, is_root: bool) -> tuple[Any, list[Tensor]]:
    def needs_alias(tensor: Tensor) -> bool:
        if is_sharded(tensor):
            return True  # The alias keeps the data when the parameter is released.
        if call.caller is None and tensor.requires_grad and (tensor.is_leaf or is_root):
            # engine.backward refuses a leaf, and DeepSpeed's hook on one output must not scale another's path.
            return True
        return calls.needs_exit(tensor)

    # Generation returns every layer's cache from every layer, so search deep only where backward needs it.
    depth = 4 if torch.is_grad_enabled() else 1
    tensors = find_tensors(output, depth)
    if aliased := list(filter(needs_alias, tensors)):
        output = with_aliases(output, aliased)
        tensors = find_tensors(output, depth)
        for parameter in filter(is_sharded, tensors):
            # It sits in an object that cannot be rebuilt, so it stays gathered until the step, as on stock.
            vars(parameter)["is_external_param"] = True
    return output, tensors
