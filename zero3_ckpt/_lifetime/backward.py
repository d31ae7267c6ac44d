"""Opens and closes calls as backward passes through them. See [Note: the lifetime of a call]."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zero3_ckpt import _torch
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._lifetime import graph
from zero3_ckpt._lifetime.records import Call, Region
from zero3_ckpt._lifetime.regions import Regions
from zero3_ckpt._schedule.gathers import Schedule
from zero3_ckpt._step import Step
from zero3_ckpt._torch import Node
from zero3_ckpt._weights import Weight


@dataclass(eq=False, slots=True)
class _Open:
    """A call or a region that backward is inside of. This is what holds the weights."""

    item: Call | Region
    thread: int
    due: Sequence[Weight] = ()  # Those whose gradients are reduced when it closes.
    diverted: dict[int, Weight] = field(default_factory=dict)  # Those that other calls share, by parameter id.
    derivative: Call | None = None  # Under create_graph, a call's backward makes nodes, and so is a call too.
    seen: dict[int, None] = field(default_factory=dict)
    handles: list[Any] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class GraphTask:
    """One run of autograd's engine. Reentrant checkpoints and cached losses nest them."""

    accumulates_every_gradient: bool
    open: dict[Call | Region, _Open] = field(default_factory=dict)  # The outermost comes first.
    unrecorded: Region | None = None  # It stands in for a recomputed region whose forward was not seen.


class BackwardCalls:
    """The open calls of one engine. Nothing is thread-local, because backward may run on any thread."""

    def __init__(
        self,
        schedule: Schedule,
        streams: Streams,
        step: Step | None,
        block_size: int,
        began: Callable[[], None],
        ended: Callable[[bool], None],
    ) -> None:
        """`began` and `ended` hear of the outermost graph task, and `ended` is told whether it raised."""
        self._schedule, self._streams, self._step = schedule, streams, step
        self._began, self._ended = began, ended
        self._large_region = 2 * block_size
        self.regions = Regions()
        self.running: list[Call] = []  # The calls whose forward is running, outermost first.
        self.has_made_derivatives = False
        self.tasks: dict[int, GraphTask] = {}
        self._call_counts: dict[Weight, int] = {}
        self._end_lock = threading.RLock()

    def expect(self, call: Call, exits: list[Node], inner_exits: list[Node]) -> None:
        """Arranges for a call that has returned to open at each of its exits."""
        if self._step is not None:
            by_call, counts = self._step.by_call, self._call_counts
            call.trained = [weight for weight in call.weights if weight in by_call and weight.parameter.requires_grad]
            call.call_counts = counts
            for weight in call.trained:
                counts[weight] = counts[weight] + 1 if weight in counts else 1
        for node in exits:
            self._open_at(node, call)
        # A hook on a part may have taken its result into the loss, so backward can also enter a block in the middle.
        inner_exit_reached = partial(self._inner_exit_reached, call)
        for node in inner_exits:
            node.register_prehook(inner_exit_reached)

    def current_task(self) -> GraphTask | None:
        key = _torch.graph_task_id()
        if key == _torch.NO_GRAPH_TASK:
            return None
        if key not in self.tasks:
            if not self.tasks:
                self._began()
            self.tasks[key] = GraphTask(_torch.accumulates_every_gradient())
            _torch.at_graph_task_end(partial(self._end, key, False), partial(self._end, key, True))
        return self.tasks[key]

    def catch_up(self, task: GraphTask) -> int:
        """Closes what the running node has left behind, and returns that node's sequence number."""
        node = _torch.current_node()
        position = _torch.ACCUMULATE_GRAD if node is None else node._sequence_nr()
        self._close_passed(task, position)
        return position

    def open_block_around(self, module: nn.Module) -> Call | None:
        """The open call that the module is a part of. A checkpoint inside a block runs the block's parts again."""
        if (task := self.current_task()) is None:
            return None
        self.catch_up(task)
        items = [item for task in self.tasks.values() for item in task.open]
        return next((item for item in items if isinstance(item, Call) and module in item.parts), None)

    def hold_for_recomputation(self, task: GraphTask, weights: Sequence[Weight]) -> None:
        """See [Note: non-reentrant checkpoints]."""
        position = self.catch_up(task)
        if not _is_held_by_a_region(task, weights):
            if (region := self.regions.recomputed_for(position, weights)) is not None and region not in task.open:
                self._open_outermost_first(task, region)
            else:
                if task.unrecorded is None or task.unrecorded not in task.open:
                    task.unrecorded = Region(position)
                    self._open(task, task.unrecorded)
                task.unrecorded.add(weights, position)
                self._schedule.acquire(task.open[task.unrecorded], weights)
        self._streams.use(weights)

    def hold_for_running_node(self, weight: Weight) -> bool:
        """Makes sure that the running node can read a weight. Returns False outside backward."""
        if (task := self.current_task()) is None:
            return False
        position = self.catch_up(task)
        if weight.holders:
            self._streams.use([weight])
        else:
            self._open(task, Call(None, position, end=position, weights=[weight]))
        return True

    def abandon(self) -> None:
        """Releases what is held for backward. Outside backward, a graph task that is still listed has raised."""
        for key in reversed(list(self.tasks)):
            self._end(key, failed=True)

    def stepped(self) -> None:
        self._call_counts = {}
        self.regions.forget()

    def _open_at(self, node: Node, call: Call) -> None:
        node.register_prehook(partial(self._exit_reached, call, node._sequence_nr()))

    def _inner_exit_reached(self, call: Call, gradients: Any) -> None:
        if not call.times_open or torch.is_grad_enabled():
            self._exit_reached(call, _torch.current_node()._sequence_nr(), gradients)

    def _exit_reached(self, call: Call, position: int, _: Any) -> None:
        if (task := self.current_task()) is None:
            return
        self._close_passed(task, position)
        if call in task.open:
            self._streams.use(call.weights)  # This exit may run on another stream than the first.
        for item in self._open_outermost_first(task, call):
            state = task.open[item]
            if isinstance(item, Region):
                continue
            if torch.is_grad_enabled():
                self._follow_derivative(task, item, state)
            elif state.diverted and self._step is not None:
                # Left on the graph, a shared weight's gradient would wait at full size for the other calls.
                state.handles += graph.divert(_ahead_in(item, state), state.diverted, self._step.add_share)

    def _open_outermost_first(self, task: GraphTask, innermost: Call | Region) -> list[Call | Region]:
        """Opens a call or a region with everything around it, and returns them all."""
        path: list[Call | Region] = [innermost] if isinstance(innermost, Region) else []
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
        for item in path:
            if item not in task.open:
                self._open(task, item)
        return path

    def _open(self, task: GraphTask, item: Call | Region) -> None:
        state, step = _Open(item, threading.get_ident()), self._step
        if isinstance(item, Region):
            if step is not None:
                step.region_opening(item.uses[-1] if item.uses else ())
            task.open[item] = state
            for weights in item.uses:
                self._schedule.acquire(state, weights)
            return
        if step is not None:
            step.opening(item.weights)
        task.open[item] = state
        _count_open_calls(item, +1)
        self._schedule.acquire(state, item.weights)
        for stream in item.other_streams:
            self._streams.use(item.weights, stream)
        if step is not None and task.accumulates_every_gradient:
            state.due = step.claimed(item.trained)
            if (counts := item.call_counts) and not torch.is_grad_enabled():
                state.diverted = {id(w.parameter): w for w in state.due if counts[w] > 1 and step.may_divert(w)}

    def _close_passed(self, task: GraphTask, position: int) -> None:
        # Each of autograd's threads keeps its own order, so only the thread that opened a call can tell.
        thread = threading.get_ident()
        passed = [item for item, state in task.open.items() if position < item.start and state.thread == thread]
        for item in reversed(passed):
            self._close(task, item)

    def _close(self, task: GraphTask, item: Call | Region, failed: bool = False) -> None:
        state = task.open.pop(item)
        for handle in state.handles:
            handle.remove()
        try:
            if isinstance(item, Call):
                _count_open_calls(item, -1)
                if self._step is not None:
                    self._step.closed(item.weights, () if failed else state.due)
        finally:
            self._schedule.release(state, item.weights)
        if isinstance(item, Call) and item.region in task.open and item.region.size > self._large_region:
            passed = [weight for weight in item.weights if item.region.weights[weight] >= item.start]
            self._schedule.release(task.open[item.region], passed)

    def _follow_derivative(self, task: GraphTask, call: Call, state: _Open) -> None:
        """Under create_graph, the new nodes use the weights too, and lead back into the middle of this call."""
        self.has_made_derivatives = True
        if state.derivative is None:
            outer = [other.derivative for other in task.open.values() if other.derivative is not None]
            start = _torch.next_sequence_number()
            state.derivative = Call(call.module, start, outer[-1] if outer else None, start, call.weights)
        derivative = state.derivative

        def record(gradients: Iterable[Tensor | None], _: Any) -> None:
            derivative.end = _torch.next_sequence_number()
            for node in graph.exits(gradients, derivative.start):
                self._open_at(node, derivative)

        for node in _ahead_in(call, state):
            self._open_at(node, call)
            state.handles.append(node.register_hook(record))
        for enclosing in self.running:
            enclosing.start = -1  # It now contains nodes that another thread may have numbered.

    def _end(self, key: int, failed: bool) -> None:
        with self._end_lock:  # A device's thread and the user's may both notice a failure.
            task = self.tasks.get(key)
            if task is None:
                return
            for item in reversed(list(task.open)):
                self._close(task, item, failed)
            try:
                if len(self.tasks) == 1:
                    if not self.running:
                        self._call_counts = {}
                    self._ended(failed)
            finally:
                del self.tasks[key]


def _is_held_by_a_region(task: GraphTask, weights: Sequence[Weight]) -> bool:
    return any(
        all([w in item.weights and (state in w.holders or w.parameter.ds_persist) for w in weights])
        for item, state in task.open.items()
        if isinstance(item, Region)
    )


def _ahead_in(call: Call, state: _Open) -> Iterable[Node]:
    """The call's nodes from the running one on, unless an earlier exit has led to them."""
    assert call.end is not None
    end = call.end if call.start >= 0 else _torch.ACCUMULATE_GRAD
    return [node for _, node in graph.walk([_torch.current_node()], call.start, end, state.seen)]


def _count_open_calls(call: Call, change: int) -> None:
    """This also keeps DeepSpeed's counter meaningful for those who read it."""
    call.times_open += change
    if call.module is not None:
        for module in (call.module, *[module for module, part in call.parts.items() if part.owns_weights]):
            module.__dict__["ds_grads_remaining"] += change
