"""The two hooks on each module that take the place of DeepSpeed's four, and the reads of other modules' weights."""

import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from torch import Tensor, nn
from torch.compiler import is_compiling

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.parameters import AVAILABLE, Parameters
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._lifetime.forward import ForwardCalls
from zero3_ckpt._lifetime.records import Call
from zero3_ckpt._lifetime.tensors import Alias, find_tensors


class ForwardListener(Protocol):
    """Hears of the outermost call."""

    def forward_began(self, module: nn.Module) -> None: ...
    def forward_ended(self) -> None: ...
    def forward_failed(self) -> None: ...


class ModuleHooks:
    def __init__(
        self,
        undo: ExitStack,
        offload: engines.Offload,
        parameters: Parameters,
        calls: ForwardCalls,
        listener: ForwardListener,
    ) -> None:
        self._offload, self._parameters, self._calls, self._listener = offload, parameters, calls, listener
        self._replace_stock_hooks()
        self._intercept_reads(undo)
        Patch.REGISTER_HOOKS.apply(undo, offload, self._register_hooks)
        Patch.RESTART_TRACE.apply(undo, offload.get_param_coordinator(), lambda restart: None)

    def unwind(self, depth: int = 0) -> None:
        """Ends forwards whose hooks never ran, as after a KeyboardInterrupt."""
        while len(self._calls.running) > depth:
            self._calls.leave(None)

    def _register_hooks(self, register: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = register(module, *args, **kwargs)
        if not args and not kwargs:  # DeepSpeed's recursion passes its counter on.
            self._replace_stock_hooks()
        return result

    def _replace_stock_hooks(self) -> None:
        """The new hooks live under DeepSpeed's handles, so code that removes its hooks removes these."""
        before, after = self._make_hooks()
        for module, stock in engines.stock_hooks(self._offload).items():
            if stock.is_complete():
                _torch.replace_forward_hooks(module, stock.before[0], stock.after[0], before, after)
                for handle in stock.before[1:] + stock.after[1:] + stock.backward:
                    handle.remove()
                vars(module)["ds_grads_remaining"] = 0

    def _make_hooks(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """They are closures, because copying a model would copy a bound method's whole engine."""
        calls, running, weights_of = self._calls, self._calls.running, self._parameters.of_call

        @torch.compiler.disable
        def before(module: nn.Module, *inputs: Any) -> None:
            if not running:
                self._listener.forward_began(module)
            calls.enter(module, inputs)
            if weights := weights_of(module):
                calls.hold(weights)

        @torch.compiler.disable
        def after(module: nn.Module, args: Any, output: Any) -> Any:
            if not running or running[-1].module is not module:
                if not any(call.module is module for call in running):
                    return None  # An earlier hook raised, so `before` never ran.
                while running[-1].module is not module:
                    calls.leave(None)
            call = running[-1]
            if sys.exc_info()[1] is not call.handled_error:
                calls.leave(None)
                if not running:
                    self._listener.forward_failed()
                return None
            if call.weights or call.gathered_by_user or call.caller is None:
                output = self._leave_with(call, output)
            else:
                calls.leave(None)
            if not running:
                self._listener.forward_ended()
            return output

        return before, after

    def _leave_with(self, call: Call, output: Any) -> Any:
        # Generation returns every layer's cache from every layer, so search deep only where backward needs it.
        depth = 4 if torch.is_grad_enabled() else 1
        tensors = find_tensors(output, depth)
        if aliased := {id(tensor) for tensor in tensors if self._needs_alias(call, tensor)}:
            output = apply_to_tensors_only(lambda t: Alias.apply(t) if id(t) in aliased else t, output)
            tensors = find_tensors(output, depth)
            for parameter in filter(engines.is_sharded, tensors):
                # It sits in an object that cannot be rebuilt, so it stays gathered until the step, as on stock.
                vars(parameter)["is_external_param"] = True
        self._calls.leave(tensors)
        return output

    def _needs_alias(self, call: Call, output: Tensor) -> bool:
        if engines.is_sharded(output):
            return True  # The alias keeps the data when the parameter is released.
        if call.caller is None and output.requires_grad and (output.is_leaf or call.module is self._offload.module):
            # engine.backward refuses a leaf, and DeepSpeed's hook on one output must not scale another's path.
            return True
        return self._calls.needs_exit(output)

    def _read(self, parameter: Any) -> None:
        """The running module reads a parameter. If that is another module's, the reader holds it too."""
        calls, weight = self._calls, self._parameters.weight_of(parameter)
        if parameter.ds_persist:
            self._parameters.ensure_persistent()
        elif calls.is_held(weight):
            pass
        elif weight.gathered_by_user:
            calls.note_gathered_by_user([weight])
        else:
            if not _torch.in_backward():
                # As on stock, it becomes the reader's for good, since the reader may keep a reference to it.
                register_external_parameter(calls.running[-1].module, parameter)
            calls.hold([weight])

    def _intercept_reads(self, undo: ExitStack) -> None:
        running, read, parameters = self._calls.running, self._read, self._parameters

        class Table(ZeROOrderedDict):
            def __getitem__(self, key: str) -> Any:
                if is_compiling() or not running:
                    return super().__getitem__(key)
                parameter: Any = OrderedDict.__getitem__(self, key)
                holders = getattr(parameter, "ds_active_sub_modules", None)
                if holders is None or running[-1] in holders:
                    return parameter
                if not (parameter.ds_persist and parameter.ds_status is AVAILABLE):
                    read(parameter)
                return parameter

            def items(self) -> Any:
                # Code that loops over parameters() gathers only what is NOT_AVAILABLE, and would read this as empty.
                in_flight = not is_compiling() and running and parameters.in_flight
                if in_flight and (found := [parameters.weight_of(p) for p in self.values() if p in in_flight]):
                    parameters.wait(found)
                return super().items()

        for table in engines.parameter_tables(self._offload.module):
            undo.callback(setattr, table, "__class__", type(table))
            table.__class__ = Table
