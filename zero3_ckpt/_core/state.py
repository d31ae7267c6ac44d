"""Gathers and releases one model's weights as its calls come and go. It works with an engine or without."""

import itertools
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from torch import nn

from zero3_ckpt._compat import module_tree, torch_internals
from zero3_ckpt._core.backward_thread import OneThread
from zero3_ckpt._core.blocks import larger_than
from zero3_ckpt._core.calls.backward import BackwardCalls, OpenScope
from zero3_ckpt._core.calls.edits import Edits
from zero3_ckpt._core.calls.forward import ForwardCalls
from zero3_ckpt._core.calls.passes import Passes
from zero3_ckpt._core.calls.records import Call
from zero3_ckpt._core.calls.tails import Tails
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gradients.step import Step
from zero3_ckpt._core.gradients.step_state import Phase
from zero3_ckpt._core.observers import Observer
from zero3_ckpt._core.param import AVAILABLE, ShardedParam, missing, size_of
from zero3_ckpt._core.param_group import ParamGroups
from zero3_ckpt._core.persistent import PersistentWeights
from zero3_ckpt._core.readers import Readers
from zero3_ckpt._core.shard_writes import ShardWrites
from zero3_ckpt._core.sizes import Sizes

_clock = itertools.count()


class ModelState:
    """Owns everything that follows one model: its parameter groups, its prefetcher, and its calls in both directions.

    The hooks in `_model/` call it: `enter` and `leave` for each module, `read` for a parameter.
    """

    def __init__(
        self,
        undo: ExitStack,
        model: nn.Module,
        blocks: Collection[nn.Module],
        sizes: Sizes,
        collectives: Collectives,
        prefetcher: Prefetcher,
        step: Step | None,
        siblings: Sequence["ModelState"] | None,
    ) -> None:
        """`siblings` has the states of all engines on these ranks. It is None for a model without an engine."""
        self.model = model
        self.sizes = sizes
        self.collectives = collectives
        self.gatherer = collectives.gatherer
        self.streams = self.gatherer.streams
        self.prefetcher = prefetcher
        self.step = step
        self._siblings = [self] if siblings is None else siblings
        self._modules = set(module_tree.modules(model))
        self._called_at = next(_clock)
        self._is_updating = False

        grad_sync = None if step is None else step.grad_sync
        reduced_by_call = () if grad_sync is None else grad_sync.reduced_by_call
        self.groups = ParamGroups(model, blocks, reduced_by_call, allows_plain_parameters=siblings is None)
        self.weights = self.groups.weights
        self.running: list[Call] = []  # The calls whose forward is running, outermost first.
        self.lone_call: nn.Module | None = None  # This rank calls it alone, so nothing here follows that call.
        self.may_validate_alone = False  # Its script was written for DDP, where the main process often does.
        self.readers = Readers()
        self.edits = Edits(self.streams)
        self._thread = OneThread()
        self.shard_writes = None if grad_sync is None else ShardWrites(grad_sync.reducer.optimizer, grad_sync.trained)
        self._persistent = PersistentWeights(collectives, self.edits, prefetcher.cache, sizes.scratch)
        self._passes = Passes(self.groups, self._persistent, prefetcher, collectives, step, self._thread)
        self._backward = BackwardCalls(undo, self.running, self._passes, prefetcher, grad_sync, self.streams, sizes)
        tails = Tails(self._backward.regions, larger_than(model, sizes.large_scope))
        self.forward = ForwardCalls(
            self.running, self._backward, prefetcher, grad_sync, self.streams, self.edits, tails
        )

        undo.callback(self._thread.release)
        for module in self._modules:
            vars(module)["ds_grads_remaining"] = 0
        ParamGroups.invalidate_all()  # This engine may have made more weights persistent.

    def is_busy(self) -> bool:
        return bool(self.running or self._backward.tasks)

    def take_turn(self) -> None:
        """Of several engines that share a module, the one that was called last serves it."""
        self._called_at = next(_clock)

    # Module calls

    def serves(self, module: nn.Module) -> bool:
        """Whether this state is to handle a call of the module. A copy of a module has its hooks, but is not served."""
        if module not in self._modules:
            return False
        if len(self._siblings) < 2:
            return True
        return self is max(
            (sibling for sibling in self._siblings if module in sibling._modules), key=ModelState._priority
        )

    def enter(self, module: nn.Module, inputs: Any) -> None:
        running = self.running
        if not running:
            self._outermost_call_began(module, inputs)
        self.readers.module_called()
        block: Call | None = None
        if running and module in running[-1].parts:
            block = running[-1]
        elif self._backward.tasks:
            block = self._backward.open_block_around(module)
        self.forward.enter(module, inputs)
        if block is not None:
            self.forward.join(block)
        group = self.groups.of(module)
        if block is None:
            if group.weights:
                self.forward.hold_group(group)
        elif external := [weight for weight in group.weights if weight not in block.readable]:
            self.forward.hold(self.groups.to_hold(external))

    def leave(self, module: nn.Module, output: Any) -> Any:
        """Returns what the module's caller is to get, or None to leave the output as it is."""
        running = self.running
        if not running or running[-1].module is not module:
            if module is self.lone_call:
                self.lone_call = None
            if not any(call.module is module for call in running):
                return None  # An earlier hook raised, or the call is another engine's.
            while running[-1].module is not module:
                self.forward.leave(None)
        call = running[-1]
        has_raised = sys.exc_info()[1] is not call.handled_error
        if has_raised:
            self.forward.leave(None)
        else:
            output = self.forward.finish(output, is_root=module is self.model)
        if call.is_tail:
            return self.leave(module, output)  # The call that the tail belongs to ends with it.
        if not running:
            self._outermost_call_ended(has_raised)
        elif not has_raised:
            self.forward.child_returned(call)
        return None if has_raised else output

    def read(self, weight: ShardedParam) -> None:
        """The running module reads a parameter. If that is another module's, the reader holds it too."""
        if self.running[-1].leaves_reads_lazy:
            return
        if weight.parameter.ds_persist:
            if weight.parameter.ds_status is not AVAILABLE:
                self.collectives.gather_exactly(dict.fromkeys([*self.groups.persistent(), weight]))
                ShardedParam.lend(self.groups.persistent())
        elif self.forward.is_held(weight):
            return
        elif weight.gathered_by_user:
            self.forward.note_gathered_by_user([weight])
        elif torch_internals.in_backward():
            self.forward.hold([weight])
        elif not self.forward.try_to_hold_in_tail(weight):
            # As on stock, it becomes the reader's for good, since the reader may keep a reference to it.
            register_external_parameter(self.running[-1].module, weight.parameter)
            self.forward.hold([weight])

    def read_outside_a_call(self) -> None:
        """A reentrant checkpoint may read a weight of a call that backward has passed, but has not yet closed.

        The recomputed nodes would save that parameter just before it is emptied. Once released, it is read lazily.
        """
        if self._backward.tasks and torch.is_grad_enabled() and (task := self._backward.current_task()):
            self._backward.catch_up(task)

    def record_operation(self, start: int, weights: list[ShardedParam], outputs: list[torch.Tensor]) -> None:
        self.forward.record_operation(start, self.groups.to_hold(weights), outputs)

    def _outermost_call_began(self, module: nn.Module, inputs: Any) -> None:
        self.streams.use_own_device()
        self.readers.call_began()
        if self._backward.current_task() is None:
            self.recover()
            self.prefetcher.cache.forward_begins(module, inputs, self._has_backward())
            self._passes.forward_began(module)
        if torch.is_grad_enabled():
            self._thread.claim()

    def _outermost_call_ended(self, has_raised: bool) -> None:
        if torch_internals.in_backward():  # There, raising is how a checkpoint stops its recomputation early.
            return
        if has_raised:
            self._passes.forward_failed()
            return
        is_training = self._has_backward() and self.step is not None and self.model.training
        self._passes.forward_ended(is_evaluation=not is_training)

    def _has_backward(self) -> bool:
        return torch.is_grad_enabled() or self._backward.regions.is_reentrant()

    def _priority(self) -> tuple[bool, bool, int]:
        return bool(self.running), bool(self._backward.tasks), self._called_at

    # The step

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Surrounds the optimizer's change to the shards."""
        assert self.step is not None and self.shard_writes is not None
        self.shard_writes.update_masters()
        self._backward.regions.forget()
        self.step.stepping()
        self.prefetcher.cache.step_begins()
        self._is_updating = True
        try:
            yield
        finally:
            self._is_updating = False
        self.streams.synchronize()
        if not self.step.was_skipped():
            self.masters_copied_to_shards()
        torch.clear_autocast_cache()  # See [Note: autocast's cache].
        self.prefetcher.cache.step_ended()
        self._thread.release()

    def masters_copied_to_shards(self) -> None:
        if self.shard_writes is not None:
            self.shard_writes.masters_copied_to_shards()

    # Failures

    def unwind(self, depth: int = 0) -> None:
        """Ends forwards whose hooks never ran, as after a KeyboardInterrupt."""
        self.lone_call = None
        if len(self.running) > depth:
            while len(self.running) > depth:
                self.forward.leave(None)
            if depth == 0:
                self._outermost_call_ended(has_raised=True)

    def abandon(self) -> None:
        """Ends every running and open call, and frees what was gathered for them."""
        self.unwind()
        self._backward.abandon()
        self.prefetcher.abort_pass()
        self.collectives.abandon()

    def recover(self) -> None:
        """Call this outside backward. It cleans up after a failed `loss.backward()`, which has no wrapper to do so."""
        self._backward.abandon()
        if self.step is not None and self.step.state.phase not in (Phase.IDLE, Phase.MANAGED):
            self.abandon()
            self.step.fail()

    # Gathers and releases that the user's code or DeepSpeed asks for

    def before_user_gather(self, weights: list[ShardedParam]) -> None:
        if not self.is_busy() and any(map(ShardedParam.is_outdated, weights)):
            self._persistent.drop_if_outdated(self.groups.persistent())
        absent = missing(weights)
        if size_of(absent) > self.sizes.large_scope:
            for state in self._siblings:
                if not state.is_busy():
                    state.prefetcher.make_way()
        self.collectives.before_user_gather(absent)
        self.gatherer.wait(weights)  # DeepSpeed would pass over a weight that is in flight, and leave it empty.
        self.store_edits(weights)
        self.streams.wait_for_shards()
        for weight in weights:
            weight.prepare_for_gather()
            weight.user_gathers()
        self.forward.note_gathered_by_user([weight for weight in weights if not weight.parameter.ds_persist])
        if absent and not (self.running or torch_internals.in_backward()):
            self.collectives.loop_ended()

    def store_edits(self, weights: Sequence[ShardedParam]) -> None:
        """Writes back what forwards have changed in persistent weights. Call this before their copies may go."""
        persistent = [weight for weight in weights if weight.parameter.ds_persist and not weight.gathered_by_user]
        if persistent:
            self.edits.store_persistent(persistent)

    def release_all(self) -> bool:
        """Returns False where DeepSpeed has to partition, since there is more to do than to drop the data."""
        if self._is_updating:
            # The check before the step has stored the edits, and the frozen weights that are kept stay right.
            self.groups.expire_user_gathers()
        else:
            for state in self._siblings:  # Another engine's calls may have edited a weight that it shares.
                state.edits.read_checks()
            self.store_edits(self.weights)
            self.groups.expire_user_gathers()
            self.prefetcher.release_all()
            for weight in self.weights:
                weight.drop_cached()
        self.gatherer.wait(self.weights)
        for weight in self.weights:
            weight.holders.clear()
        if any(weight.parameter.nvme_swapper for weight in self.weights[:1]):
            return False
        self.gatherer.free_even_if_held([weight for weight in self.weights if weight.parameter.ds_status is AVAILABLE])
        return True

    # For the diagnostics

    def observe(self, undo: ExitStack, observer: Observer) -> None:
        """Tells the observer of collectives and gradients until `undo` is closed."""
        self.collectives.observers.append(observer)
        undo.callback(self.collectives.observers.remove, observer)

    def has_partial_gradient(self, weight: ShardedParam) -> bool:
        return self.step is not None and weight in self.step.grad_sync.reducer.partial


def is_held_by_a_tail(parameter: Any) -> bool:
    return any(isinstance(scope, Call) and scope.is_tail for scope in _scopes_that_hold(parameter))


def is_held_for_no_module(parameter: Any) -> bool:
    """A weight may also be held for a whole checkpoint, for a single node, or for the tail of a call."""
    scopes = _scopes_that_hold(parameter)
    return any(not isinstance(scope, Call) or scope.module is None or scope.is_tail for scope in scopes)


def _scopes_that_hold(parameter: Any) -> list[object]:
    """The module ids that an unpatched engine keeps in the same set are left out."""
    holders = [holder for holder in parameter.ds_active_sub_modules if isinstance(holder, (Call, OpenScope))]
    return [holder.scope if isinstance(holder, OpenScope) else holder for holder in holders]
