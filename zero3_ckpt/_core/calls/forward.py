"""Holds each call's weights while its forward runs, and records what its backward will need."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._compat.torch_internals import Node
from zero3_ckpt._core.calls import graph, saved_tensors
from zero3_ckpt._core.calls.backward import BackwardCalls
from zero3_ckpt._core.calls.casts import CastChecks
from zero3_ckpt._core.calls.edits import Edits
from zero3_ckpt._core.calls.records import Call
from zero3_ckpt._core.calls.tails import Tails
from zero3_ckpt._core.calls.tensors import find_side_results, find_tensors, with_aliases
from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gradients.grad_sync import GradSync
from zero3_ckpt._core.param import ShardedParam, is_sharded
from zero3_ckpt._core.param_group import ParamGroup, Part
from zero3_ckpt._core.streams import Streams


class ForwardCalls:
    """Owns the stack of one model's running calls. `ModelState` calls it from the modules' hooks."""

    def __init__(
        self,
        running: list[Call],
        backward: BackwardCalls,
        prefetcher: Prefetcher,
        grad_sync: GradSync | None,
        streams: Streams,
        edits: Edits,
        tails: Tails,
    ) -> None:
        self._running = running
        self._backward = backward
        self._prefetcher = prefetcher
        self._grad_sync = grad_sync
        self._streams = streams
        self._edits = edits
        self._casts = CastChecks(streams)
        self._tails = tails
        self.has_other_streams = False  # A part of some block has run on a stream of the model's own.

    # The start of a call

    def enter(self, module: nn.Module, inputs: Any) -> Call:
        caller = self._running[-1] if self._running else None
        call = Call(module, torch_internals.next_sequence_number(), caller)
        call.inputs = inputs
        call.handled_error = sys.exc_info()[1]
        self._running.append(call)
        return call

    def hold_group(self, group: ParamGroup) -> None:
        call = self._running[-1]
        call.group = group
        self.hold(group.held)
        call.readable = group.weights
        call.parts = group.parts
        if group.parts:
            call.stream = self._streams.current()
            call.inner_exits = [] if torch.is_grad_enabled() and not call.recomputed else None

    def join(self, block: Call) -> None:
        """Makes the running call a part of a block that holds its weights already."""
        call = self._running[-1]
        call.readable = block.readable
        call.parts = block.parts
        call.stream = block.stream
        if self._streams.current() != block.stream:
            self._streams.use(block.weights)

    def hold(self, weights: Sequence[ShardedParam]) -> None:
        """Gathers weights for the running call. They count from its start, however late it asks for them."""
        call = self._running[-1]
        backward = self._backward
        task = backward.current_task()
        if task is not None and not call.weights:
            call.recomputed = backward.regions.is_recomputing()
        may_be_numbered_elsewhere = task is not None or backward.has_made_derivatives
        if weights and may_be_numbered_elsewhere and not (call.weights or call.recomputed):
            # Each thread numbers nodes from its own counter, so here a number cannot tell an input from a result.
            call.input_nodes = graph.exits(_side_results(call), 0) if torch.is_grad_enabled() else ()
        call.weights = [*call.weights, *weights]
        if task is not None and call.recomputed:
            if weights:
                backward.hold_for_recomputation(task, weights)
            return
        has_backward = torch.is_grad_enabled() or backward.regions.is_reentrant()
        if task is not None:
            backward.catch_up(task)
        elif self._grad_sync is not None and has_backward:
            self._grad_sync.call_began(weights)
        self._prefetcher.acquire(call, weights)
        snapshot = self._edits.before_call(weights, has_backward)
        call.snapshots = [*call.snapshots, snapshot]

    def needs_no_part_hooks(self) -> bool:
        """Parts are followed for backward, and so that their streams wait for gathers. A token may need neither."""
        if torch.is_grad_enabled() or self.has_other_streams:
            return False
        return self._prefetcher.is_generating() and self._prefetcher.cache.holds_whole

    # While it runs

    def is_held(self, weight: ShardedParam) -> bool:
        """Whether the running call, or one around it, holds the weight."""
        call: Call | None = self._running[-1]
        while call is not None and weight not in call.readable and weight not in call.weights:
            call = call.caller
        return call is not None

    def try_to_hold_in_tail(self, weight: ShardedParam) -> bool:
        """Returns False if the weight has to be held for the whole of the running call. See [Note: tails]."""
        if not self._tails.note_read(self._running[-1], weight):
            return False
        self._hold_in_tail([weight])
        return True

    def child_returned(self, child: Call) -> None:
        read_next = self._tails.child_returned(self._running[-1], child)
        if weights := [weight for weight in read_next if not self.is_held(weight)]:
            self._hold_in_tail(weights)

    def note_gathered_by_user(self, weights: Sequence[ShardedParam]) -> None:
        if self._running:
            call = self._running[-1]
            call.gathered_by_user = [*call.gathered_by_user, *weights]

    def part_runs_on(self, stream: Any) -> None:
        """A part of the running block is on another stream than the block began on."""
        call: Call | None = self._running[-1]
        while call is not None:
            if call.parts and stream not in call.other_streams:
                call.other_streams = [*call.other_streams, stream]
                self.has_other_streams = True
                self._streams.use(list(call.readable))
            call = call.caller

    def part_returned(self, exits: list[Node], module: nn.Module, part: Part, args: Any, output: Any) -> Any:
        """Adds the part's exits to those of its block, and returns the output for its caller."""
        if type(output) is Tensor and output._base is None and not graph.has_later_nodes(output):
            exits.append(output.grad_fn)  # This is the usual case, which needs no search.
        else:
            output = with_aliases(output, list(filter(graph.has_later_nodes, find_tensors(output))))
            found = graph.exits(find_tensors(output), 0)
            exits += found[-1:] if type(output) is Tensor else found  # A lone view is covered by its base.
        if part.may_store_results:
            exits += graph.exits(find_side_results(module, args), 0)
        return output

    def _hold_in_tail(self, weights: Sequence[ShardedParam]) -> None:
        reader = self._running[-1]
        if not reader.is_tail:
            assert reader.module is not None
            tail = self.enter(reader.module, reader.inputs)
            tail.start = reader.start if reader.tail_start is None else reader.tail_start
            tail.is_tail = True
            tail.handled_error = reader.handled_error
            tail.last_child = reader.last_child
        self.hold(weights)

    # Its end

    def finish(self, output: Any, is_root: bool) -> Any:
        """Ends the running call, which has returned, and gives the output that its caller is to get."""
        call = self._running[-1]
        if not (call.snapshots or call.gathered_by_user or call.recomputed or call.caller is None):
            self.leave(None)  # It has held nothing, so backward need not hear of it.
            return output
        # Generation returns every layer's cache from every layer, so search deep only where backward needs it.
        depth = 4 if torch.is_grad_enabled() else 1
        tensors = find_tensors(output, depth)
        if aliased := [tensor for tensor in tensors if _needs_own_node(call, tensor, is_root)]:
            output = with_aliases(output, aliased)
            tensors = find_tensors(output, depth)
            for parameter in filter(is_sharded, tensors):
                # It sits in an object that cannot be rebuilt, so from now on only a step frees it, as on stock.
                vars(parameter)["is_external_param"] = True
        self.leave(tensors)
        return output

    def leave(self, outputs: list[Tensor] | None) -> None:
        """Ends the running call. `outputs` is None if it raised, as it does at a checkpoint's early stop."""
        call = self._running.pop()
        call.end = torch_internals.next_sequence_number()
        if call.direct_calls is not None:
            call.direct_calls.end()
        try:
            if outputs is not None and not call.recomputed:
                for snapshot in call.snapshots:
                    self._edits.after_call(snapshot)
                if call.weights or call.gathered_by_user or outputs:
                    self._prepare_backward(call, outputs)
        finally:
            call.forget_forward()
            if call.weights and not call.recomputed:
                self._prefetcher.release(call, call.weights)

    def record_operation(self, start: int, weights: list[ShardedParam], outputs: list[Tensor]) -> None:
        """Has backward treat one operation of the user's code on these weights as a call."""
        exits = graph.exits(outputs, start)
        # One rank may do this alone, and would then wait for another last call than the others.
        if not (weights and exits) or (self._grad_sync is not None and self._grad_sync.waits_for_last_call):
            return
        caller = self._running[-1] if self._running else None
        call = Call(None, start, caller, torch_internals.next_sequence_number(), weights)
        self._backward.expect(call, exits, [])

    def _prepare_backward(self, call: Call, outputs: list[Tensor]) -> None:
        assert call.end is not None
        exits = graph.exits(outputs, call.start)
        inner_exits = []
        if call.weights:
            self._backward.regions.note(call)
            has_other_nodes = call.end - call.start > (1 if exits else 0)
            if has_other_nodes and (exits or torch.is_grad_enabled()):
                exits = graph.exits(outputs + _side_results(call), call.start)
            if call.inner_exits and call.region is None:  # A region opens wherever its recomputation starts.
                known = {None, *exits, *call.input_nodes}
                candidates = dict.fromkeys(call.inner_exits)
                inner_exits = [node for node in candidates if node not in known and node._sequence_nr() >= call.start]
        exits = [node for node in exits if node not in call.input_nodes]
        if exits or inner_exits:
            self._backward.expect(call, exits, inner_exits)
            if call.region is None:
                saved_tensors.replace(call, exits + inner_exits, self._backward, self._casts)


def _side_results(call: Call) -> list[Tensor]:
    assert call.module is not None
    return find_side_results(call.module, call.inputs)


def _needs_own_node(call: Call, output: Tensor, is_root: bool) -> bool:
    """Whether the call has to return this output under an `Alias`."""
    if is_sharded(output):
        return True  # The alias keeps the data when the parameter is released.
    if not output.requires_grad:
        return False
    if call.caller is None and (output.is_leaf or is_root):
        return True  # engine.backward refuses a leaf, and DeepSpeed's hook on one output must not scale another's path.
    if call.recomputed or not call.weights or not torch.is_grad_enabled():
        return False
    if torch_internals.has_gradient_hooks(output):
        return True  # A tensor's hooks run before those of its node, which is too early for one that reads a weight.
    return not graph.exits([output], call.start) or graph.has_later_nodes(output)
