"""Holds each call's weights while its forward runs, and records what its backward will need."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zero3_ckpt import _torch
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._lifetime import graph, saved_weights
from zero3_ckpt._lifetime.backward import BackwardCalls
from zero3_ckpt._lifetime.edits import Edits
from zero3_ckpt._lifetime.records import Call, Part, Unit
from zero3_ckpt._lifetime.tails import Tails
from zero3_ckpt._lifetime.tensors import find_side_results, find_tensors, with_aliases
from zero3_ckpt._schedule.gathers import Schedule
from zero3_ckpt._step import Step
from zero3_ckpt._torch import Node
from zero3_ckpt._weights import Weight


class ForwardCalls:
    def __init__(
        self,
        schedule: Schedule,
        streams: Streams,
        step: Step | None,
        backward: BackwardCalls,
        edits: Edits,
        tails: Tails,
    ) -> None:
        self._schedule, self._streams, self._step = schedule, streams, step
        self._backward, self._edits, self.tails = backward, edits, tails
        self.running = backward.running

    def enter(self, module: nn.Module, inputs: Any) -> Call:
        running = self.running
        call = Call(module, _torch.next_sequence_number(), running[-1] if running else None)
        call.inputs, call.handled_error = inputs, sys.exc_info()[1]
        running.append(call)
        return call

    def hold_unit(self, unit: Unit) -> None:
        call = self.running[-1]
        call.unit = unit
        self.hold(unit.weights, list(unit.all_weights))
        call.readable, call.parts = unit.all_weights, unit.parts
        if unit.parts:
            call.stream = self._streams.current()
            call.inner_exits = [] if torch.is_grad_enabled() and not call.recomputed else None

    def join(self, block: Call) -> None:
        """Makes the running call a part of a block that holds its weights already."""
        call = self.running[-1]
        call.readable, call.parts, call.stream = block.readable, block.parts, block.stream
        if self._streams.current() != block.stream:
            self._streams.use(block.weights)

    def hold(self, weights: Sequence[Weight], watched: Sequence[Weight]) -> None:
        """Gathers weights for the running call. They count from its start, however late it asks for them."""
        call, backward = self.running[-1], self._backward
        task = backward.current_task()
        if task is not None and not call.weights:
            call.recomputed = backward.regions.is_recomputing()
        may_be_numbered_elsewhere = task is not None or backward.has_made_derivatives
        if weights and may_be_numbered_elsewhere and not (call.weights or call.recomputed):
            # Each thread numbers nodes from its own counter, so here a number cannot tell an input from a result.
            call.input_nodes = graph.exits(self._side_results(call), 0) if torch.is_grad_enabled() else ()
        call.weights = [*call.weights, *weights]
        if task is not None and call.recomputed:
            if weights:
                backward.hold_for_recomputation(task, weights)
            return
        has_backward, schedule = torch.is_grad_enabled() or backward.regions.is_reentrant(), self._schedule
        if task is not None:
            backward.catch_up(task)
        elif self._step is not None and self._step.counts_calls:
            self._step.count_call(weights, has_backward)
        schedule.acquire(call, weights)
        snapshot = self._edits.before_call(watched, has_backward, schedule.is_generating())
        call.snapshots = [*call.snapshots, snapshot]

    def hold_in_tail(self, weights: Sequence[Weight]) -> None:
        """See [Note: tails]."""
        reader = self.running[-1]
        if not reader.is_tail:
            assert reader.module is not None
            tail = self.enter(reader.module, reader.inputs)
            tail.start = reader.start if reader.tail_start is None else reader.tail_start
            tail.is_tail, tail.handled_error, tail.last_child = True, reader.handled_error, reader.last_child
        self.hold(weights, weights)

    def child_returned(self, child: Call) -> None:
        if weights := [w for w in self.tails.child_returned(self.running[-1], child) if not self.is_held(w)]:
            self.hold_in_tail(weights)

    def is_held(self, weight: Weight) -> bool:
        """Whether the running call, or one around it, holds the weight."""
        call: Call | None = self.running[-1]
        while call is not None and weight not in call.readable and weight not in call.weights:
            call = call.caller
        return call is not None

    def note_gathered_by_user(self, weights: Sequence[Weight]) -> None:
        if self.running:
            self.running[-1].gathered_by_user = [*self.running[-1].gathered_by_user, *weights]

    def part_runs_on(self, stream: Any) -> None:
        """A part of the running block is on another stream than the block began on."""
        call: Call | None = self.running[-1]
        while call is not None:
            if call.parts and stream not in call.other_streams:
                call.other_streams = [*call.other_streams, stream]
                self._streams.use(list(call.readable))
            call = call.caller

    def part_returned(self, exits: list[Node], module: nn.Module, part: Part, args: Any, output: Any) -> Any:
        """Adds the part's exits to those of its block, and returns the output for its caller."""
        if output.__class__ is Tensor and output._base is None and not graph.has_later_nodes(output):
            exits.append(output.grad_fn)
        else:
            output = with_aliases(output, list(filter(graph.has_later_nodes, find_tensors(output))))
            exits += graph.exits(find_tensors(output), 0)[-1 if output.__class__ is Tensor else 0 :]
        if part.may_store_results:
            exits += graph.exits(find_side_results(module, args), 0)
        return output

    def needs_exit(self, output: Tensor) -> bool:
        """Whether the running call has to return this output under a new node."""
        call = self.running[-1]
        if call.recomputed or not (call.weights and output.requires_grad and torch.is_grad_enabled()):
            return False
        # A tensor's hooks run before those of its node, which would be too early for one that reads a weight.
        if _torch.has_gradient_hooks(output):
            return True
        return not graph.exits([output], call.start) or graph.has_later_nodes(output)

    def leave(self, outputs: list[Tensor] | None) -> None:
        """Ends the running call. `outputs` is None if it raised, as it does at a checkpoint's early stop."""
        call = self.running.pop()
        call.end = _torch.next_sequence_number()
        try:
            if outputs is not None and not call.recomputed:
                for snapshot in call.snapshots:
                    self._edits.after_call(snapshot)
                if call.weights or call.gathered_by_user or outputs:
                    self._prepare_backward(call, outputs)
        finally:
            call.inputs = call.handled_error = call.inner_exits = None
            call.input_nodes = call.snapshots = ()
            if call.weights and not call.recomputed:
                self._schedule.release(call, call.weights)

    def record_operation(self, start: int, weights: list[Weight], outputs: list[Tensor]) -> None:
        """Has backward treat one operation inside `whole_weights()` as a call."""
        if weights and (exits := graph.exits(outputs, start)):
            call = Call(None, start, self.running[-1] if self.running else None, _torch.next_sequence_number(), weights)
            if self._step is not None and self._step.counts_calls:
                self._step.count_call(weights, not _torch.in_backward())
            self._backward.expect(call, exits, [])
            saved_weights.replace(call, exits, self._backward.hold_for_running_node, self._edits)

    def _prepare_backward(self, call: Call, outputs: list[Tensor]) -> None:
        assert call.end is not None
        exits, inner_exits = graph.exits(outputs, call.start), []
        if call.weights:
            self._backward.regions.note(call)
            has_other_nodes = call.end - call.start > (1 if exits else 0)
            if has_other_nodes and (exits or torch.is_grad_enabled()):
                exits = graph.exits(outputs + self._side_results(call), call.start)
            if call.inner_exits and call.region is None:  # A region opens wherever its recomputation starts.
                known = {None, *exits, *call.input_nodes}
                inner = [node for node in dict.fromkeys(call.inner_exits) if node not in known]
                inner_exits = [node for node in inner if node._sequence_nr() >= call.start]
        exits = [node for node in exits if node not in call.input_nodes]
        if exits or inner_exits:
            self._backward.expect(call, exits, inner_exits)
            if call.region is None:
                saved_weights.replace(call, exits + inner_exits, self._backward.hold_for_running_node, self._edits)

    @staticmethod
    def _side_results(call: Call) -> list[Tensor]:
        assert call.module is not None
        return find_side_results(call.module, call.inputs)
