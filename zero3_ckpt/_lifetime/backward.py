"""Opens and closes calls as backward passes through them. See [Note: the lifetime of a call]."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._lifetime import graph
from zero3_ckpt._lifetime.records import BackwardListener, Call, Gathers, GradientSink, Region, Shares
from zero3_ckpt._lifetime.regions import Regions
from zero3_ckpt._torch import Node
from zero3_ckpt._weights import Weight


@dataclass(eq=False, slots=True)
class _Open:
    """A call or a region that backward is inside of. This is what holds the weights."""

    item: Call | Region
    thread: int
    due: Sequence[Weight] = ()  # Those whose gradients are reduced when it closes.
    shares: Shares = field(default_factory=dict)
    derivative: Call | None = None  # Under create_graph, a call's backward makes nodes, and so is a call too.
    seen: set[int] = field(default_factory=set)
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
        gathers: Gathers,
        gradients: GradientSink,
        listener: BackwardListener,
        running: list[Call],
        block_size: int,
    ) -> None:
        self._gathers, self._gradients, self._listener = gathers, gradients, listener
        self._large_region = 2 * block_size
        self.regions = Regions()
        self.running = running  # The calls whose forward is running, outermost first.
        self.has_made_derivatives = False
        self._tasks: dict[int, GraphTask] = {}
        self._call_counts: Counter[Weight] = Counter()
        self._end_lock = threading.RLock()

    def expect(self, call: Call, exits: list[Node]) -> None:
        """Arranges for a call that has returned to open at each of its exits."""
        call.call_counts = self._call_counts
        for weight in call.trained:
            self._call_counts[weight] += 1
        for node in exits:
            self._open_at(node, call)

    def current_task(self) -> GraphTask | None:
        key = _torch.graph_task_id()
        if key == _torch.NO_GRAPH_TASK:
            return None
        if key not in self._tasks:
            if not self._tasks:
                self._listener.backward_began()
            self._tasks[key] = GraphTask(_torch.accumulates_every_gradient())
            _torch.at_graph_task_end(partial(self._end, key, False), partial(self._end, key, True))
        return self._tasks[key]

    def catch_up(self, task: GraphTask) -> int:
        """Closes what the running node has left behind, and returns that node's sequence number."""
        node = _torch.current_node()
        position = _torch.ACCUMULATE_GRAD if node is None else _torch.sequence_number(node)
        self._close_passed(task, position)
        return position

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
                self._gathers.acquire(task.open[task.unrecorded], weights)
        self._gathers.use(weights)

    def hold_for_running_node(self, weight: Weight) -> bool:
        """Makes sure that the running node can read a weight. Returns False outside backward."""
        if (task := self.current_task()) is None:
            return False
        position = self.catch_up(task)
        if weight.holders:
            self._gathers.use([weight])
        else:
            self._open(task, Call(None, position, end=position, weights=[weight]))
        return True

    def abandon(self) -> None:
        """Releases what is held for backward. Outside backward, a graph task that is still listed has raised."""
        for key in reversed(list(self._tasks)):
            self._end(key, failed=True)

    def stepped(self) -> None:
        self._call_counts = Counter()
        self.regions.forget()

    def _open_at(self, node: Node, call: Call) -> None:
        node.register_prehook(partial(self._exit_reached, call, _torch.sequence_number(node)))

    def _exit_reached(self, call: Call, position: int, _: Any) -> None:
        if (task := self.current_task()) is None:
            return
        self._close_passed(task, position)
        if call in task.open:
            self._gathers.use(call.weights)  # This exit may run on another stream than the first.
        for item in self._open_outermost_first(task, call):
            state = task.open[item]
            if isinstance(item, Region):
                continue
            if torch.is_grad_enabled():
                self._follow_derivative(task, item, state)
            elif state.shares:
                # Left on the graph, a shared weight's gradient would wait at full size for the other calls.
                for node in _ahead_in(item, state):
                    state.handles += graph.divert(node, state.shares, self._gradients.share_computed)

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
        state = _Open(item, threading.get_ident())
        self._gradients.opening(() if isinstance(item, Region) else item.weights)
        task.open[item] = state
        if isinstance(item, Region):
            for weights in item.uses:
                self._gathers.acquire(state, weights)
            return
        _count_open_calls(item, +1)
        self._gathers.acquire(state, item.weights)
        if task.accumulates_every_gradient:
            # Autograd gives no gradient to a parameter that was frozen after its forward.
            state.due = [weight for weight in item.trained if weight.parameter.requires_grad]
            if (counts := item.call_counts) and not torch.is_grad_enabled():
                state.shares = {w: None for w in state.due if counts[w] > 1 and self._gradients.may_divert(w)}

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
                self._gradients.closed(item.weights, () if failed else state.due, state.shares)
        finally:
            self._gathers.release(state, item.weights)
        if isinstance(item, Call) and item.region in task.open and item.region.size > self._large_region:
            passed = [weight for weight in item.weights if item.region.weights[weight] >= item.start]
            self._gathers.release(task.open[item.region], passed)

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
            task = self._tasks.get(key)
            if task is None:
                return
            for item in reversed(list(task.open)):
                self._close(task, item, failed)
            try:
                if len(self._tasks) == 1:
                    if not self.running:
                        self._call_counts = Counter()
                    (self._listener.backward_failed if failed else self._listener.backward_ended)()
            finally:
                del self._tasks[key]


def _is_held_by_a_region(task: GraphTask, weights: Sequence[Weight]) -> bool:
    return any(
        all(weight in item.weights and (state in weight.holders or weight.persistent) for weight in weights)
        for item, state in task.open.items()
        if isinstance(item, Region)
    )


def _ahead_in(call: Call, state: _Open) -> Iterable[Node]:
    """The call's nodes from the running one on, unless an earlier exit has led to them."""
    assert call.end is not None
    end = call.end if call.start >= 0 else _torch.ACCUMULATE_GRAD
    return graph.walk([_torch.current_node()], call.start, end, state.seen)


def _count_open_calls(call: Call, change: int) -> None:
    """Keeps DeepSpeed's counter meaningful for those who read it."""
    if call.module is not None:
        attributes = vars(call.module)
        attributes["ds_grads_remaining"] = attributes.get("ds_grads_remaining", 0) + change
