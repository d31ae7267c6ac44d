"""Opens and closes calls as backward passes through them. See [Note: the lifetime of a call]."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._compat.torch_internals import Node
from zero3_ckpt._core.calls import graph
from zero3_ckpt._core.calls.passes import Passes
from zero3_ckpt._core.calls.records import Call, Region
from zero3_ckpt._core.calls.regions import Regions
from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gradients.grad_sync import GradSync
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._core.streams import Streams

Scope = Call | Region


@dataclass(eq=False, slots=True)
class OpenScope:
    """A call or a region that backward is inside of. This is what holds the weights."""

    scope: Scope
    thread: int
    trained: Sequence[ShardedParam] = ()  # Those whose reductions become pending when it closes.
    shared: dict[int, ShardedParam] = field(default_factory=dict)  # Those that other calls use too, by parameter id.
    derivative: Call | None = None  # Under create_graph, a call's backward makes nodes, and so is a call too.
    seen: dict[Node, None] = field(default_factory=dict)  # Those of its nodes that have been given hooks.
    handles: list[RemovableHandle] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class GraphTask:
    """One run of autograd's engine. Reentrant checkpoints and cached losses nest them."""

    accumulates_every_gradient: bool
    open: dict[Scope, OpenScope] = field(default_factory=dict)  # The outermost comes first.
    unrecorded: Region | None = None  # It stands in for a recomputed region whose forward was not seen.


class BackwardCalls:
    """Owns the open scopes of one model, and the hooks through which autograd opens them.

    Nothing is thread-local, because backward may run on any thread.
    """

    def __init__(
        self,
        undo: ExitStack,
        running: list[Call],
        passes: Passes,
        prefetcher: Prefetcher,
        grad_sync: GradSync | None,
        streams: Streams,
        sizes: Sizes,
    ) -> None:
        """`running` has the calls whose forward is running, outermost first. `ForwardCalls` keeps it up to date."""
        self._running = running
        self._passes = passes
        self._prefetcher = prefetcher
        self._grad_sync = grad_sync
        self._streams = streams
        self._sizes = sizes
        self.regions = Regions()
        self.tasks: dict[int, GraphTask] = {}
        self.has_made_derivatives = False
        self._end_lock = threading.RLock()
        if grad_sync is not None:
            for weight in grad_sync.trained:
                hook = unserializable_hook(partial(self._gradient_arriving, grad_sync, weight))
                undo.enter_context(weight.parameter.register_hook(hook))

    def expect(self, call: Call, exits: list[Node], inner_exits: list[Node]) -> None:
        """Arranges for a call that has returned to open at each of its exits."""
        if self._grad_sync is not None:
            call.trained = self._grad_sync.call_returned(call.weights)
            call.call_counts = self._grad_sync.call_counts
        for node in exits:
            self._open_at(node, call)
        # A hook on a part may have taken its result into the loss, so backward can also enter a block in the middle.
        inner_exit_reached = partial(self._inner_exit_reached, call)
        for node in inner_exits:
            node.register_prehook(inner_exit_reached)

    def current_task(self) -> GraphTask | None:
        """The running graph task, or None outside backward. Nothing announces a task, so this is what notices it."""
        key = torch_internals.graph_task_id()
        if key == torch_internals.NO_GRAPH_TASK:
            return None
        if key not in self.tasks:
            if not self.tasks:
                self._passes.backward_began(inside_forward=bool(self._running))
            self.tasks[key] = GraphTask(torch_internals.accumulates_every_gradient())
            torch_internals.at_graph_task_end(
                on_success=partial(self._end_task, key, has_raised=False),
                on_failure=partial(self._end_task, key, has_raised=True),
            )
        return self.tasks[key]

    def catch_up(self, task: GraphTask) -> int:
        """Closes what the running node has left behind, and returns that node's sequence number."""
        node = torch_internals.current_node()
        position = torch_internals.ACCUMULATE_GRAD if node is None else node._sequence_nr()
        self._close_passed(task, position)
        return position

    def open_block_around(self, module: nn.Module) -> Call | None:
        """The open call that the module is a part of. A checkpoint inside a block runs the block's parts again."""
        current = self.current_task()
        if current is None:
            return None
        self.catch_up(current)
        for task in self.tasks.values():
            for scope in task.open:
                if isinstance(scope, Call) and module in scope.parts:
                    return scope
        return None

    def hold_for_recomputation(self, task: GraphTask, weights: Sequence[ShardedParam]) -> None:
        """See [Note: non-reentrant checkpoints]."""
        position = self.catch_up(task)
        if not _is_held_by_a_region(task, weights):
            region = self.regions.recomputed_for(position, weights)
            if region is not None and region not in task.open:
                self._open_outermost_first(task, region)
            else:
                if task.unrecorded is None or task.unrecorded not in task.open:
                    task.unrecorded = Region(position)
                    self._open_region(task, task.unrecorded)
                task.unrecorded.add(weights, position)
                self._prefetcher.acquire(task.open[task.unrecorded], weights)
        self._streams.use(weights)

    def hold_for_running_node(self, weight: ShardedParam) -> bool:
        """Makes sure that the running node can read a weight. Returns False outside backward."""
        task = self.current_task()
        if task is None:
            return False
        position = self.catch_up(task)
        if weight.holders:
            self._streams.use([weight])
        else:
            self._open_call(task, Call(None, position, end=position, weights=[weight]))
        return True

    def abandon(self) -> None:
        """Releases what is held for backward. Outside backward, a graph task that is still listed has raised."""
        for key in reversed(list(self.tasks)):
            self._end_task(key, has_raised=True)

    # Autograd's hooks

    def _open_at(self, node: Node, call: Call) -> None:
        node.register_prehook(partial(self._exit_reached, call, node._sequence_nr()))

    @torch_internals.never_compile
    def _inner_exit_reached(self, call: Call, gradients: Any) -> None:
        if not call.times_open or torch.is_grad_enabled():
            self._exit_reached(call, torch_internals.current_node()._sequence_nr(), gradients)

    @torch_internals.never_compile
    def _exit_reached(self, call: Call, position: int, gradients: Any) -> None:
        task = self.current_task()
        if task is None:
            return
        self._close_passed(task, position)
        if call in task.open:
            self._streams.use(call.weights)  # This exit may run on another stream than the first.
        for scope in self._open_outermost_first(task, call):
            if isinstance(scope, Region):
                continue
            opened = task.open[scope]
            if torch.is_grad_enabled():
                self._follow_derivative(task, scope, opened)
            elif opened.shared and self._grad_sync is not None:
                opened.handles += self._grad_sync.take_partial_gradients(_nodes_ahead(scope, opened), opened.shared)

    @torch_internals.never_compile
    def _gradient_arriving(self, grad_sync: GradSync, weight: ShardedParam, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or not grad_sync.accepts(weight, gradient):
            return None
        if not weight.holders:
            self.current_task()  # This may be the first sign that a backward is running.
        return grad_sync.arriving(weight, gradient)

    def _end_task(self, key: int, has_raised: bool) -> None:
        with self._end_lock:  # A device's thread and the user's may both notice a failure.
            task = self.tasks.get(key)
            if task is None:
                return
            for scope in reversed(list(task.open)):
                self._close(task, scope, has_raised)
            try:
                if len(self.tasks) == 1:
                    self._passes.backward_ended(has_raised, inside_forward=bool(self._running))
            finally:
                del self.tasks[key]

    # Opening and closing

    def _open_outermost_first(self, task: GraphTask, innermost: Scope) -> list[Scope]:
        """Opens a call or a region with everything around it, and returns them all."""
        path: list[Scope] = [innermost] if isinstance(innermost, Region) else []
        call = innermost.caller if isinstance(innermost, Region) else innermost
        while call is not None and call.end is not None:  # A forward that runs this backward holds its own weights.
            if call.weights:
                path.append(call)
            if call.region is not None:
                if call.region in path:
                    path.remove(call.region)
                path.append(call.region)
            call = call.caller
        path.reverse()
        for scope in path:
            if scope in task.open:
                continue
            if isinstance(scope, Region):
                self._open_region(task, scope)
            else:
                self._open_call(task, scope)
        return path

    def _open_region(self, task: GraphTask, region: Region) -> None:
        if self._grad_sync is not None:
            self._grad_sync.region_opening(region.uses[-1] if region.uses else ())
        opened = task.open[region] = OpenScope(region, threading.get_ident())
        for weights in region.uses:
            self._prefetcher.acquire(opened, weights)

    def _open_call(self, task: GraphTask, call: Call) -> None:
        grad_sync = self._grad_sync
        if grad_sync is not None:
            grad_sync.call_opening(call.weights)  # This reduces what the calls before it have left.
        opened = task.open[call] = OpenScope(call, threading.get_ident())
        call.count_open(+1)
        self._prefetcher.acquire(opened, call.weights)
        for stream in call.other_streams:
            self._streams.use(call.weights, stream)
        if grad_sync is not None and task.accumulates_every_gradient:
            opened.trained = list(filter(grad_sync.claims, call.trained))
            if call.call_counts and not torch.is_grad_enabled():
                opened.shared = grad_sync.shared_among(opened.trained, call.call_counts)

    def _close_passed(self, task: GraphTask, position: int) -> None:
        # Each of autograd's threads keeps its own order, so only the thread that opened a call can tell.
        thread = threading.get_ident()
        passed = [scope for scope, opened in task.open.items() if position < scope.start and opened.thread == thread]
        for scope in reversed(passed):
            self._close(task, scope)

    def _close(self, task: GraphTask, scope: Scope, has_raised: bool = False) -> None:
        opened = task.open.pop(scope)
        torch.clear_autocast_cache()  # See [Note: autocast's cache].
        for handle in opened.handles:
            handle.remove()
        if isinstance(scope, Region):
            self._prefetcher.release(opened, scope.weights)
            return
        try:
            scope.count_open(-1)
            if self._grad_sync is not None:
                self._grad_sync.call_closed(scope.weights, () if has_raised else opened.trained)
        finally:
            self._prefetcher.release(opened, scope.weights)
        region = scope.region
        if region is not None and region in task.open and region.size > self._sizes.large_scope:
            passed = [weight for weight in scope.weights if region.weights[weight] >= scope.start]
            self._prefetcher.release(task.open[region], passed)

    def _follow_derivative(self, task: GraphTask, call: Call, opened: OpenScope) -> None:
        """Under create_graph, the new nodes use the weights too, and lead back into the middle of this call."""
        self.has_made_derivatives = True
        if opened.derivative is None:
            outer = [other.derivative for other in task.open.values() if other.derivative is not None]
            start = torch_internals.next_sequence_number()
            opened.derivative = Call(call.module, start, outer[-1] if outer else None, start, call.weights)
        derivative = opened.derivative

        def record(gradients: Iterable[Tensor | None], incoming: Any) -> None:
            derivative.end = torch_internals.next_sequence_number()
            for node in graph.exits(gradients, derivative.start):
                self._open_at(node, derivative)

        for node in _nodes_ahead(call, opened):
            self._open_at(node, call)
            opened.handles.append(node.register_hook(record))
        for enclosing in self._running:
            enclosing.start = -1  # It now contains nodes that another thread may have numbered.


def _is_held_by_a_region(task: GraphTask, weights: Sequence[ShardedParam]) -> bool:
    return any(
        all([w in scope.weights and (opened in w.holders or w.parameter.ds_persist) for w in weights])
        for scope, opened in task.open.items()
        if isinstance(scope, Region)
    )


def _nodes_ahead(call: Call, opened: OpenScope) -> list[Node]:
    """The call's nodes from the running one on, unless an earlier exit has led to them."""
    assert call.end is not None
    end = call.end if call.start >= 0 else torch_internals.ACCUMULATE_GRAD
    return graph.walk([torch_internals.current_node()], call.start, end, opened.seen)
