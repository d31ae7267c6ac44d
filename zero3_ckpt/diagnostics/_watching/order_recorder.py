"""Records a step's `Order`. It follows module calls and autograd alone, so a stock engine gives the same record."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from zero3_ckpt._compat import engines, module_tree, releases, torch_internals
from zero3_ckpt._compat.checkpoints import Checkpoints
from zero3_ckpt._core.blocks import find_blocks
from zero3_ckpt._core.calls import graph
from zero3_ckpt._core.state import is_held_by_a_tail
from zero3_ckpt.diagnostics import _probes
from zero3_ckpt.diagnostics._probes import Parameter
from zero3_ckpt.diagnostics._report.measurements import Measurements
from zero3_ckpt.diagnostics._report.order import Action, Order, SavedModule, SavedPass, SavedWeight

# A step that exceeds either bound is not recorded. They keep a report well below the size that can be read.
_MOST_PASSES = 2**16
_MOST_EVENTS = 2**19
_CHECKPOINT_KEY = "zero3_ckpt order"
Event = tuple[int, int, int]


@dataclass(eq=False)
class _Scope:
    """A module's call, or a non-reentrant checkpoint."""

    module: int | None  # The index of its `SavedModule`. A checkpoint has none.
    start: int  # The sequence number of the first autograd node that it can make.
    path: tuple[_Scope, ...]  # The scopes around it, outermost first.
    opened_in: int = torch_internals.NO_GRAPH_TASK
    recomputations: list[Event] = field(default_factory=list)  # Only a checkpoint has any.


class OrderRecorder:
    """Owns the record of the running step, and puts that of the latest whole one into a report. `Watcher` calls it."""

    def __init__(self, engine: engines.Engine, parameters: Collection[Parameter], report: Measurements) -> None:
        self._report = report
        self._indices = {parameter: index for index, parameter in enumerate(parameters)}
        self._weights = _describe(engine, parameters)
        layers, self._layer_size = find_blocks(engine.module, sys.maxsize)
        self._in_layers = {module for layer in layers for module in module_tree.modules(layer)}
        # ZeRO-3 gives no id to the modules inside a leaf module, which gather nothing.
        hooked = [module for module in module_tree.modules(engine.module) if "ds_id" in vars(module)]
        self._with_weights = {module for module in hooked if next(module_tree.parameters(module), None) is not None}
        self._checkpoints = Checkpoints()
        self._module_indices: dict[tuple[nn.Module | None, tuple[int, ...]], int] = {}
        self._modules: list[SavedModule] = []
        self._running: list[_Scope | None] = []  # None stands for a call that gathers nothing.
        self._open: list[_Scope] = []  # What backward is inside of, outermost first.
        self._events: list[Event] = []  # These belong to the running pass.
        self._is_backward = False
        self._is_in_backward = False
        self._outermost: set[nn.Module] = set()  # The modules that the user's code has called in the running pass.
        self._distinct: dict[tuple[bool, tuple[Event, ...]], int] = {}
        self._passes: list[int] = []
        self._is_too_long = False
        self._times_seen = 0

    def forward_began(self, module: nn.Module) -> None:
        if module not in self._with_weights or self._checkpoints.is_recomputing():
            self._running.append(None)
            return
        if callers := [call for call in self._running if call is not None]:
            path = (*callers[-1].path, callers[-1])
        elif torch_internals.in_backward():
            path = self._still_open()
        else:
            self._outermost_call_began(module)
            path = ()
        start = torch_internals.next_sequence_number()
        call = _Scope(self._index_of(module, _probes.fetched_with(module)), start, self._with_checkpoint(path, start))
        self._running.append(call)
        self._note_call(call)

    def forward_ending(self, module: nn.Module, outputs: list[Tensor]) -> None:
        """Comes before the engine releases the call's weights, and notes those of a tail. See [Note: tails]."""
        call = self._running[-1] if self._running else None
        if call is None or module in self._in_layers or not module_tree.children(module):
            return
        if late := [p for p in self._indices if p.ds_active_sub_modules and is_held_by_a_tail(p)]:
            tail = _Scope(self._index_of(None, late), call.start, (*call.path, call))
            self._note_call(tail)
            self._expect_backward(tail, outputs)

    def forward_ended(self, outputs: list[Tensor]) -> None:
        call = self._running.pop() if self._running else None
        if call is not None:
            self._expect_backward(call, outputs)

    def stepped(self) -> None:
        """Ends a step, or one call of an engine that has no optimizer."""
        self._end_pass()
        self._running = []
        if self._passes and not self._is_too_long:
            self._times_seen += 1
            self._report.order = self._order()
        self._distinct = {}
        self._passes = []
        self._is_too_long = False

    def _order(self) -> Order:
        return Order(
            weights=self._weights,
            modules=list(self._modules),
            layer_size=self._layer_size,
            distinct_passes=[
                SavedPass(is_backward=is_backward, events=[list(event) for event in events])
                for is_backward, events in self._distinct
            ],
            passes=list(self._passes),
            times_seen=self._times_seen,
        )

    # Passes

    def _outermost_call_began(self, module: nn.Module) -> None:
        """As in the prefetcher, another module that the loop calls directly after a forward extends that pass."""
        if self._is_backward or module in self._outermost:
            self._end_pass()
            if not self._report.has_optimizer:
                self.stepped()
        self._outermost.add(module)

    def _notice_backward(self) -> None:
        if not (self._is_in_backward or self._running):
            self._end_pass()
            self._is_backward = True
            self._is_in_backward = True
            torch_internals.at_graph_task_end(self._backward_ended, self._backward_ended)

    def _backward_ended(self) -> None:
        self._is_in_backward = False

    def _end_pass(self) -> None:
        if self._events and not self._is_too_long:
            key = (self._is_backward, tuple(self._events))
            self._passes.append(self._distinct.setdefault(key, len(self._distinct)))
            event_count = sum(len(events) for _, events in self._distinct)
            self._is_too_long = len(self._passes) > _MOST_PASSES or event_count > _MOST_EVENTS
        self._events = []
        self._open = []
        self._outermost = set()
        self._is_backward = False

    # Forward

    def _index_of(self, module: nn.Module | None, own: Iterable[Parameter]) -> int:
        key = (module, tuple(self._indices_of(own)))
        if key not in self._module_indices:
            self._module_indices[key] = len(self._modules)
            inside = module_tree.parameters(module) if module is not None and module in self._in_layers else ()
            self._modules.append(SavedModule(own=list(key[1]), as_block=self._indices_of(inside)))
        return self._module_indices[key]

    def _indices_of(self, parameters: Iterable[Parameter]) -> list[int]:
        return [self._indices[parameter] for parameter in parameters if parameter in self._indices]

    def _with_checkpoint(self, path: tuple[_Scope, ...], start: int) -> tuple[_Scope, ...]:
        """Adds the non-reentrant checkpoint that the caller has entered, if there is one."""
        frame = self._checkpoints.forward_frame()
        if frame is None:
            return path
        # The scope is kept among the locals of the checkpoint's frame, so that it ends with the checkpoint.
        checkpoint = frame.f_locals.setdefault(_CHECKPOINT_KEY, {}).setdefault(self, _Scope(None, start, path))
        return path if checkpoint in path else (*path, checkpoint)

    def _note_call(self, call: _Scope) -> None:
        assert call.module is not None
        calls_around = [scope for scope in call.path if scope.module is not None or self._is_in_backward]
        self._events.append((len(calls_around), Action.FORWARD.value, call.module))
        checkpoints = [scope for scope in call.path if scope.module is None]
        if checkpoints:
            checkpoints[-1].recomputations.append((len(call.path), Action.RECOMPUTATION.value, call.module))

    # Backward

    def _expect_backward(self, call: _Scope, outputs: list[Tensor]) -> None:
        for node in graph.exits(outputs, call.start):
            node.register_prehook(partial(self._exit_reached, call))

    def _exit_reached(self, call: _Scope, gradients: Any) -> None:
        self._notice_backward()
        if call in self._open:
            return
        path = [*call.path, call]
        for depth, scope in enumerate(path):
            if scope in self._open:
                continue
            scope.opened_in = torch_internals.graph_task_id()
            if scope.module is None:
                self._events += [(depth, Action.CHECKPOINT.value, 0), *scope.recomputations]
            else:
                self._events.append((depth, Action.BACKWARD.value, scope.module))
        self._open = path

    def _still_open(self) -> tuple[_Scope, ...]:
        """A reentrant checkpoint calls modules in backward. They lie inside the scopes that backward has not left."""
        self._notice_backward()
        task = torch_internals.graph_task_id()
        position = torch_internals.current_node()._sequence_nr()
        while self._open and (self._open[-1].opened_in, self._open[-1].start) > (task, position):
            self._open.pop()
        return tuple(self._open)


def _describe(engine: engines.Engine, parameters: Collection[Parameter]) -> list[SavedWeight]:
    optimizer = engines.optimizer_of(engine)
    gradient_bytes = {}
    if optimizer is not None:
        for parameter in engines.trained_parameters(optimizer):
            dtype = releases.own_reduction_dtype(optimizer, parameter) or parameter.dtype
            gradient_bytes[parameter] = dtype.itemsize
    return [
        SavedWeight(elements=p.ds_numel, bytes_each=p.element_size(), gradient_bytes_each=gradient_bytes.get(p, 0))
        for p in parameters
    ]
