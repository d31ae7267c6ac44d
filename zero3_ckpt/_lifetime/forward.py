"""Holds each call's weights while its forward runs, and records what its backward will need."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from zero3_ckpt import _torch
from zero3_ckpt._errors import Zero3CkptWarning
from zero3_ckpt._lifetime import graph, saved_weights
from zero3_ckpt._lifetime.backward import BackwardCalls
from zero3_ckpt._lifetime.records import Call, Gathers
from zero3_ckpt._lifetime.tensors import find_side_results
from zero3_ckpt._weights import Weight


class ForwardCalls:
    def __init__(self, gathers: Gathers, backward: BackwardCalls) -> None:
        self._gathers, self._backward = gathers, backward
        self.running = backward.running
        self._reported_changes: set[nn.Module | None] = set()

    def enter(self, module: nn.Module, inputs: Any) -> Call:
        running = self.running
        call = Call(module, _torch.next_sequence_number(), running[-1] if running else None)
        call.inputs, call.handled_error = inputs, sys.exc_info()[1]
        running.append(call)
        return call

    def hold(self, weights: Sequence[Weight]) -> None:
        """Gathers weights for the running call. They count from its start, however late it asks for them."""
        call, backward = self.running[-1], self._backward
        task = backward.current_task()
        if task is not None and not call.weights:
            call.recomputed = backward.regions.is_recomputing()
        if not (call.weights or call.recomputed) and (task is not None or backward.has_made_derivatives):
            # Each thread numbers nodes from its own counter, so here a number cannot tell an input from a result.
            call.input_nodes = graph.exits(self._side_results(call), 0) if torch.is_grad_enabled() else ()
        call.weights = [*call.weights, *weights]
        if task is not None and call.recomputed:
            backward.hold_for_recomputation(task, weights)
            return
        if task is not None:
            backward.catch_up(task)
        self._gathers.acquire(call, weights)
        call.versions += _versions(weights)

    def is_held(self, weight: Weight) -> bool:
        """Whether the running call, or one around it, holds the weight."""
        call: Call | None = self.running[-1]
        while call is not None and weight not in call.weights:
            call = call.caller
        return call is not None

    def note_gathered_by_user(self, weights: Sequence[Weight]) -> None:
        if self.running:
            self.running[-1].gathered_by_user = [*self.running[-1].gathered_by_user, *weights]

    def needs_exit(self, output: Tensor) -> bool:
        """Whether the running call has to return this output under a new node."""
        call = self.running[-1]
        if call.recomputed or not (call.weights and output.requires_grad and torch.is_grad_enabled()):
            return False
        # A tensor's hooks run before those of its node, which would be too early for one that reads a weight.
        return _torch.has_gradient_hooks(output) or not graph.exits([output], call.start)

    def leave(self, outputs: list[Tensor] | None) -> None:
        """Ends the running call. `outputs` is None if it raised, as it does at a checkpoint's early stop."""
        call = self.running.pop()
        call.end = _torch.next_sequence_number()
        try:
            if outputs is not None and not call.recomputed and (call.weights or call.gathered_by_user or outputs):
                self._prepare_backward(call, outputs)
        finally:
            call.inputs = call.handled_error = None
            call.input_nodes = ()
            if call.weights and not call.recomputed:
                self._gathers.release(call, call.weights)

    def _prepare_backward(self, call: Call, outputs: list[Tensor]) -> None:
        assert call.end is not None
        exits, node_count = graph.exits(outputs, call.start), call.end - call.start
        is_changed = call.versions != _versions(call.weights)
        if call.weights:
            self._backward.regions.note(call)
            call.trained = [w for w in call.weights if w.reduced_by_call and w.parameter.requires_grad]
            if node_count > 1 if exits else node_count > 0 and torch.is_grad_enabled():
                exits = graph.exits(outputs + self._side_results(call), call.start)
        if exits := [node for node in exits if node not in call.input_nodes]:
            self._backward.expect(call, exits)
            if call.region is None and not is_changed:
                saved_weights.replace(call, exits, self._backward.hold_for_running_node)
        if is_changed and not call.gathered_by_user and call.module not in self._reported_changes:
            self._reported_changes.add(call.module)
            warn_of_change_in_place(", ".join(weight.name for weight in call.weights))

    @staticmethod
    def _side_results(call: Call) -> list[Tensor]:
        assert call.module is not None
        return find_side_results(call.module, call.inputs)


def warn_of_change_in_place(names: str) -> None:
    warnings.warn(
        f"The module that uses {names} changes a weight in place during forward, as Embedding(max_norm=...) does. "
        "ZeRO-3 keeps only the shards, so that change is lost. Make it between steps, inside "
        "deepspeed.zero.GatheredParameters(weight, modifier_rank=0).",
        Zero3CkptWarning,
        stacklevel=1,
    )


def _versions(weights: Sequence[Weight]) -> int:
    return sum([_torch.version(weight.parameter) for weight in weights])
