"""The lifetime of a call: from when to when its parameters have to be gathered.

Autograd numbers nodes as forward creates them, and backward always runs the highest-numbered node
that is ready. So a call *opens* when backward reaches a tensor that it produced, and *closes* when
backward runs a node from before its start. Should backward come back, it is through another
such tensor, which opens the call again. docs/how-it-works.md has the whole argument.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from zero3_ckpt import _graph
from zero3_ckpt._graph import Sums
from zero3_ckpt._internals import autograd
from zero3_ckpt._internals.autograd import Node
from zero3_ckpt._tensors import find_side_results


@dataclass(eq=False, slots=True)
class Hold:
    """One reason to keep a unit's parameters gathered. A unit is a module, or one borrowed parameter."""

    unit: nn.Module
    parameters: list[nn.Parameter]
    for_backward: bool = False
    yields: bool = False  # to the end of a user's GatheredParameters

    def __repr__(self) -> str:
        return f"<{'backward' if self.for_backward else 'forward'} of {type(self.unit).__name__}>"


@dataclass(eq=False, slots=True)
class Call:
    """One use of a unit, which made the nodes numbered from `start` up to `end`."""

    unit: nn.Module
    start: int
    end: int = autograd.ACCUMULATOR_NUMBER
    hold: Hold | None = None  # during forward
    trained: list[nn.Parameter] = field(default_factory=list)  # those that no enclosing call holds too
    uses: Counter[nn.Parameter] | None = None  # by all calls that wait for the same backward


@dataclass(eq=False, slots=True)
class Frame:
    """A module whose forward is running: its own call, then one for each parameter that it borrows."""

    module: nn.Module
    inputs: Any
    start: int
    replaying: Task | None = None  # the backward for which a non-reentrant checkpoint recomputes it
    calls: list[Call] = field(default_factory=list)
    older: Collection[Node] = ()  # its inputs' nodes, where another thread may have numbered them


@dataclass(eq=False, slots=True)
class Visit:
    """An open call."""

    hold: Hold
    thread: int
    gradients: Sums  # this call's share of each, caught on its way
    derivative: Call | None = None  # under create_graph, backward is itself a call
    seen: set[int] = field(default_factory=set)
    handles: list[Any] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Task:
    """One run of autograd's engine. Reentrant checkpoints and cached losses nest them."""

    accumulates_everything: bool
    visits: dict[Call, Visit] = field(default_factory=dict)
    replayed: list[Hold] = field(default_factory=list)  # in the order of their recomputation
    replayed_for: int | None = None  # the node that asked for it


class Store(Protocol):
    def parameters_of(self, unit: nn.Module) -> list[nn.Parameter]: ...
    def holders(self, parameter: nn.Parameter) -> set[Any]: ...
    def is_gathered(self, parameter: nn.Parameter) -> bool: ...
    def stand_in(self, parameter: nn.Parameter) -> nn.Module: ...
    def acquire(self, hold: Hold) -> None: ...
    def release(self, hold: Hold) -> None: ...


class Listener(Protocol):
    def backward_began(self) -> None: ...
    def backward_ended(self) -> None: ...
    def backward_failed(self) -> None: ...
    def may_split(self, parameter: nn.Parameter) -> bool: ...
    def call_closed(self, parameters: list[nn.Parameter], gradients: Sums) -> None: ...


class Calls:
    """All calls of one engine. Nothing is thread-local: on a GPU, backward runs on another thread."""

    def __init__(self, store: Store, listener: Listener) -> None:
        self._store, self._listener = store, listener
        self.frames: list[Frame] = []
        self._tasks: dict[int, Task] = {}
        self._uses: Counter[nn.Parameter] = Counter()
        self._made_derivatives = False
        self._failure_lock = threading.RLock()

    # Forward

    def enter(self, module: nn.Module, inputs: Any = ()) -> None:
        frame = Frame(module, inputs, autograd.next_number())
        task = self._task()
        if task is None:
            self.abandon_backward()
        elif autograd.in_non_reentrant_recomputation():
            frame.replaying = task
        self.frames.append(frame)
        if parameters := self._store.parameters_of(module):
            self._begin_call(frame, task, Hold(module, parameters))

    def read(self, parameter: nn.Parameter) -> bool:
        """The running module reads a parameter, maybe another module's. False if none is running."""
        if not self.frames:
            return False
        frame, holders = self.frames[-1], self._store.holders(parameter)
        if any(call.hold in holders for running in reversed(self.frames) for call in running.calls):
            return True
        hold = Hold(self._store.stand_in(parameter), [parameter], yields=frame.replaying is None)
        self._begin_call(frame, self._task(), hold)
        return True

    def leave(self, outputs: list[Tensor] | None) -> None:
        """Ends the running module's forward. `outputs` is None if it raised, as a checkpoint's early stop does."""
        frame = self.frames.pop()
        made = autograd.next_number() - frame.start
        holds = [call.hold for call in frame.calls if call.hold is not None]
        if frame.replaying is None:
            if outputs is not None:
                self._await_backward(frame, outputs, made)
        elif outputs is None or made > 1 or any(output.requires_grad for output in outputs):
            return  # the checkpoint may have saved its parameters, so they stay
        else:
            frame.replaying.replayed[:] = [hold for hold in frame.replaying.replayed if hold not in holds]
        for hold in holds:
            self._store.release(hold)

    def _begin_call(self, frame: Frame, task: Task | None, hold: Hold) -> None:
        node = autograd.current_node() if task is not None else None
        if task is not None and node is not None:
            position = autograd.number(node)
            self._close_passed(task, position)  # first, or it could release what is gathered next
            if task.replayed_for != position:
                self._release_replayed(task)  # another region's recomputation begins
                task.replayed_for = position
        threads_may_mix = task is not None or self._made_derivatives
        if threads_may_mix and not frame.calls and frame.replaying is None and torch.is_grad_enabled():
            frame.older = _graph.entries(find_side_results(frame.module, frame.inputs), 0)
        self._store.acquire(hold)
        # A borrowed parameter counts from the frame's start too: a checkpoint around the read will read it again.
        frame.calls.append(Call(hold.unit, frame.start, hold=hold))
        if frame.replaying is not None:
            # The checkpoint checks a frozen weight's shape after recomputing, and backward is about to need it.
            frame.replaying.replayed.append(hold)

    def _await_backward(self, frame: Frame, outputs: list[Tensor], made: int) -> None:
        calls, module = frame.calls, frame.module
        if made > 1 and all(call.unit is not module for call in calls) and self._store.parameters_of(module):
            calls.append(Call(module, frame.start))  # it has gained external parameters
        if not calls:
            return
        entries = _graph.entries(outputs, frame.start)
        may_have_other_exits = made > 1 if entries else made > 0 and torch.is_grad_enabled()
        if may_have_other_exits:
            entries = _graph.entries(outputs + find_side_results(module, frame.inputs), frame.start)
        if not (entries := [node for node in entries if node not in frame.older]):
            return
        for call in calls:
            if call.start >= 0:
                call.end = autograd.next_number()
            if call.hold is not None:
                call.trained = [p for p in call.hold.parameters if p.requires_grad and len(self._store.holders(p)) == 1]
                call.uses = self._uses
                self._uses.update(call.trained)
        for node in entries:
            self._open_at(node, calls)
        if made == 1 and not any(p.requires_grad for call in calls for p in self._store.parameters_of(call.unit)):
            entries[0].register_hook(partial(self._passed_only_node, frame.start))

    # Backward

    def rescue(self, parameter: nn.Parameter) -> None:
        """A gradient needs its parameter's full shape, even one that arrives outside every open call."""
        task = self._task()
        if task is not None and not self._store.is_gathered(parameter):
            self._open(task, Call(self._store.stand_in(parameter), autograd.ACCUMULATOR_NUMBER))

    def _open_at(self, node: Node, calls: list[Call]) -> None:
        node.register_prehook(partial(self._reached, calls, autograd.number(node)))

    def _reached(self, calls: list[Call], position: int, _: Any) -> None:
        task = self._task()
        if task is None:
            return
        self._close_passed(task, position)
        for call in calls:
            visit = task.visits.get(call) or self._open(task, call)
            if torch.is_grad_enabled():
                self._follow_derivative(call, visit)
            elif visit.gradients:
                # Left on the graph, a shared parameter's gradient would wait at full size for the other calls.
                for node in _graph.walk(call.start, call.end, visit.seen):
                    visit.handles += _graph.divert(node, visit.gradients)

    def _passed_only_node(self, position: int, *_: Any) -> None:
        """Frozen weights have no gradient to wait for, so they go at their last use."""
        task = self._task()
        if task is not None and not torch.is_grad_enabled():
            self._close_passed(task, position - 1)

    def _open(self, task: Task, call: Call) -> Visit:
        if task.replayed and not self.frames and all(hold.unit is not call.unit for hold in task.replayed):
            self._release_replayed(task)  # backward has left that region
        hold = Hold(call.unit, self._store.parameters_of(call.unit), for_backward=True)
        self._store.acquire(hold)
        shared = []
        if call.uses and task.accumulates_everything and not torch.is_grad_enabled():
            shared = [p for p in call.trained if call.uses[p] > 1 and self._listener.may_split(p)]
        visit = task.visits[call] = Visit(hold, threading.get_ident(), dict.fromkeys(shared))
        _count(call.unit, +1)
        return visit

    def _close_passed(self, task: Task, position: int) -> None:
        # Each device's thread keeps its own order, so only the thread that opened a call can tell.
        thread = threading.get_ident()
        for call in [call for call, visit in task.visits.items() if position < call.start and visit.thread == thread]:
            self._close(task, call)

    def _close(self, task: Task, call: Call, failed: bool = False) -> None:
        visit = task.visits[call]
        parameters = visit.hold.parameters
        if not failed and (task.accumulates_everything or any(p.grad is not None for p in parameters)):
            self._listener.call_closed(parameters, visit.gradients)
        del task.visits[call]
        _count(call.unit, -1)
        for handle in visit.handles:
            handle.remove()
        for index in reversed(range(len(task.replayed))):
            if task.replayed[index].unit is call.unit:
                self._release_replayed(task, index)  # what was recomputed after it has been passed too
                break
        self._store.release(visit.hold)

    def _release_replayed(self, task: Task, first: int = 0) -> None:
        while len(task.replayed) > first:
            self._store.release(task.replayed.pop())

    def _follow_derivative(self, call: Call, visit: Visit) -> None:
        """create_graph: the new nodes use the parameters too, and lead back into the middle of this call."""
        self._made_derivatives = True
        derivative = visit.derivative = visit.derivative or Call(call.unit, autograd.next_number())

        def record(gradients: Iterable[Tensor | None], _: Any) -> None:
            derivative.end = autograd.next_number()
            for node in _graph.entries(gradients, derivative.start):
                self._open_at(node, [derivative])

        for node in _graph.walk(call.start, call.end, visit.seen):
            self._open_at(node, [call])
            visit.handles.append(node.register_hook(record))
        for frame in self.frames:  # these now contain nodes that another thread may have numbered
            frame.start = -1
            for enclosing in frame.calls:
                enclosing.start = -1

    # The beginning and end of a backward

    def _task(self) -> Task | None:
        key = autograd.task_id()
        if key == autograd.NO_TASK:
            return None
        if key not in self._tasks:
            if not self._tasks:
                self._listener.backward_began()
            self._tasks[key] = Task(autograd.accumulates_everything())
            autograd.at_task_end(partial(self._end, key, False), partial(self._end, key, True))
        return self._tasks[key]

    def _end(self, key: int, failed: bool) -> None:
        with self._failure_lock:  # on a GPU, the device's thread and the user's may both notice a failure
            task = self._tasks.get(key)
            if task is None:
                return
            for call in list(task.visits):
                self._close(task, call, failed)
            self._release_replayed(task)
            try:
                if len(self._tasks) == 1:
                    (self._listener.backward_failed if failed else self._listener.backward_ended)()
                    if not self.frames:
                        self.forget_uses()
            finally:
                del self._tasks[key]

    def abandon_backward(self) -> None:
        """Outside backward, a task that is still listed has raised."""
        if self._tasks:
            for key in reversed(list(self._tasks)):
                self._end(key, failed=True)

    def forget_uses(self) -> None:
        self._uses = Counter()


def _count(unit: nn.Module, change: int) -> None:
    attributes = vars(unit)
    attributes["ds_grads_remaining"] = attributes.get("ds_grads_remaining", 0) + change
