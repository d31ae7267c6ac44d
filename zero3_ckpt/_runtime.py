"""Gathers and releases one model's weights as its calls come and go. It works with an engine or without."""

import itertools
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from torch import nn

from zero3_ckpt import _hooks, _torch
from zero3_ckpt._comm import shards
from zero3_ckpt._comm.gatherer import Gatherer
from zero3_ckpt._comm.lookout import Lookout
from zero3_ckpt._deepspeed import linear
from zero3_ckpt._lifetime.backward import BackwardCalls
from zero3_ckpt._lifetime.edits import Edits
from zero3_ckpt._lifetime.forward import ForwardCalls
from zero3_ckpt._lifetime.records import Call
from zero3_ckpt._lifetime.tails import Tails
from zero3_ckpt._readers import Readers
from zero3_ckpt._schedule.blocks import larger_than
from zero3_ckpt._schedule.gathers import Limits, Schedule
from zero3_ckpt._schedule.history import BACKWARD
from zero3_ckpt._self_check.checker import SelfCheck
from zero3_ckpt._step import Phase, Step
from zero3_ckpt._tables import Tables, forget_units
from zero3_ckpt._threads import OneThread
from zero3_ckpt._units import Units
from zero3_ckpt._weights import AVAILABLE, OnTouch, Weight, is_sharded, missing, weight_of

# The runtimes of each engine, by the ranks that they share, and by the modules that they have.
_on_ranks: dict[tuple[int, ...], list["Runtime"]] = {}
_schedules: dict[tuple[int, ...], list[Schedule]] = {}
_of_module: dict[nn.Module, list["Runtime"]] = {}
_clock = itertools.count()


def weights_in(model: nn.Module) -> list[Weight]:
    return [weight_of(parameter, name) for name, parameter in model.named_parameters() if is_sharded(parameter)]


class Runtime:
    def __init__(
        self,
        undo: ExitStack,
        model: nn.Module,
        gatherer: Gatherer,
        self_check: SelfCheck,
        limits: Limits,
        blocks: list[nn.Module],
        block_size: int,
        step: Step | None = None,
    ) -> None:
        self.model, self.gatherer, self.streams, self.step = model, gatherer, gatherer.streams, step
        self.self_check = self_check
        self._ledger_at_call_start = (0, 0)  # These are its counts of all collectives and of gathers.
        self.weights = weights_in(model)
        self.persistent_parameters: Any = None  # DeepSpeed's list of them, if there is an engine.
        self.peers: list[Runtime] = [self]
        self.lookout: Lookout | None = None
        sharded = [weight for weight in self.weights if not weight.parameter.ds_persist]
        self.schedule = Schedule(gatherer, limits, block_size, sharded)
        self.units = Units(model, blocks, step.by_call if step else ())
        self.edits = Edits(self.streams, gatherer.observer)
        self.backward = BackwardCalls(
            self.schedule, self.streams, step, block_size, self._backward_began, self._backward_ended
        )
        self.tails = Tails(self.backward.regions, larger_than(model, 2 * block_size))
        self._calls = ForwardCalls(self.schedule, self.streams, step, self.backward, self.edits, self.tails)
        self.running = self._calls.running
        if step is not None:
            step.notice_backward, step.batch_ended = self.backward.current_task, self._batch_ended
        self.thread = OneThread()
        self.readers = Readers()
        self.called_at = next(_clock)
        self._modules = dict.fromkeys(model.modules())
        current_stream = self.streams.current if self.streams.exist else None
        self.hooks = _hooks.make_hooks(model, self._calls, current_stream, self._enter, self._forward_ended)
        undo.callback(self.thread.release)
        linear.TORCH_LINEAR.share(undo)
        for module in self._modules:
            vars(module)["ds_grads_remaining"] = 0
        forget_units()  # This engine may have made more weights persistent.
        self._tables = Tables(undo, self)

    def join_other_engines(self, undo: ExitStack) -> None:
        ranks = self.gatherer.digest.ranks
        self.peers, self.schedule.peers = _on_ranks.setdefault(ranks, []), _schedules.setdefault(ranks, [])
        self.peers.append(self)
        self.schedule.peers.append(self.schedule)
        for module in self._modules:
            _of_module.setdefault(module, []).append(self)
        undo.callback(self._leave_other_engines)

    def _leave_other_engines(self) -> None:
        self.peers.remove(self)
        self.schedule.peers.remove(self.schedule)
        for module in self._modules:
            _of_module[module].remove(self)
            if not _of_module[module]:
                del _of_module[module]

    def is_busy(self) -> bool:
        return bool(self.running or self.backward.tasks)

    def take_turn(self) -> None:
        """Of several engines that share a module, the one that was called last serves it."""
        self.called_at = next(_clock)

    # Forward

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if module not in self._modules:
            return  # It is a copy of one of the model's modules, with the hooks copied along.
        if len(sharing := _of_module.get(module, ())) > 1 and self is not max(sharing, key=_priority):
            return
        calls, running = self._calls, self.running
        if not running:
            self.readers.call_began()
            self._forward_began(module)
        self.readers.module_called()
        if running and module in running[-1].parts:
            block: Call | None = running[-1]
        else:
            block = self.backward.open_block_around(module) if self.backward.tasks else None
        calls.enter(module, inputs)
        if block is not None:
            calls.join(block)
            if external := [weight for weight in self.units.of(module).all_weights if weight not in block.readable]:
                calls.hold(self.units.held_of(external), external)
        elif (unit := self.units.of(module)).all_weights:
            calls.hold_unit(unit)

    def _forward_began(self, module: nn.Module) -> None:
        if self.backward.current_task() is None:
            self.recover()
            self._tables.refresh()
            self.schedule.begin(module)
            ledger = self.gatherer.digest.ledger
            self._ledger_at_call_start = (ledger.count, ledger.gathers)
            self._ensure_persistent()
        if torch.is_grad_enabled():
            self.thread.claim()

    def _forward_ended(self, has_raised: bool) -> None:
        if _torch.in_backward():  # There, raising is how a checkpoint stops its recomputation early.
            return
        if has_raised:
            self.note_failure()
            self._leave_failed_forward()
        else:
            self._return_to_user(is_training=torch.is_grad_enabled())
            has_backward = torch.is_grad_enabled() or self.backward.regions.is_reentrant()
            self._check_call(is_evaluation=not (has_backward and self.step is not None and self.model.training))

    def _leave_failed_forward(self) -> None:
        """The other ranks may have finished this call, and then this one has to go on from the same state."""
        self.schedule.pause_after_failure()
        if self.lookout is not None:
            self.lookout.catch_up_later(partial(self._check_call, is_evaluation=False))

    def _check_call(self, is_evaluation: bool) -> None:
        """A call that needed no other rank leaves no trace, so one rank may make it alone."""
        ledger = self.gatherer.digest.ledger
        count, gathers = self._ledger_at_call_start
        if ledger.count != count:
            self.self_check.call_ended(has_gathered=ledger.gathers != gathers, is_evaluation=is_evaluation)

    def read(self, weight: Weight) -> None:
        """The running module reads a parameter. If that is another module's, the reader holds it too."""
        calls = self._calls
        if OnTouch.is_on():
            pass
        elif weight.parameter.ds_persist:
            if weight.parameter.ds_status is not AVAILABLE:
                self.gatherer.gather_exactly(dict.fromkeys([*self._persistent(), weight]))
        elif calls.is_held(weight):
            pass
        elif weight.gathered_by_user:
            calls.note_gathered_by_user([weight])
        elif not _torch.in_backward() and self.tails.note_read(self.running[-1], weight):
            calls.hold_in_tail([weight])
        else:
            if not _torch.in_backward():
                # As on stock, it becomes the reader's for good, since the reader may keep a reference to it.
                register_external_parameter(self.running[-1].module, weight.parameter)
            calls.hold([weight], [weight])

    def record_operation(self, start: int, weights: list[Weight], outputs: list[torch.Tensor]) -> None:
        self._calls.record_operation(start, self.units.held_of(weights), outputs)

    def _persistent(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.parameter.ds_persist]

    def _ensure_persistent(self) -> None:
        """They are missing at first, and after GatheredParameters."""
        if absent := missing(self._persistent()):
            self.gatherer.gather_exactly(absent)

    # Backward

    def _backward_began(self) -> None:
        if (step := self.step) is not None:
            if step.phase is Phase.FAILED:
                step.fail()
            if step.phase is Phase.IDLE:
                step.phase = Phase.DIRECT
                if not _torch.in_autograd_grad():
                    self.expect_gradients(Phase.DIRECT)
        if not self.running:
            self._expire_user_gathers()
            self.schedule.begin(BACKWARD)
            self._ensure_persistent()

    def expect_gradients(self, phase: Phase) -> None:
        assert self.step is not None
        self.step.begin(phase, reduces_in_any_case=phase is Phase.MANAGED)
        self.self_check.backward_began()

    def _backward_ended(self, has_raised: bool) -> None:
        if has_raised:
            self.note_failure()
        if not self.running:
            self.schedule.discard() if has_raised else self._return_to_user(is_training=True)
        if self.step is None:
            self.thread.release()
        elif not has_raised:
            self.step.task_ended(inside_forward=bool(self.running))
        elif self.step.phase is not Phase.MANAGED:
            self.step.phase = Phase.FAILED

    def _batch_ended(self) -> None:
        if not self.running:
            self.schedule.expect_step()

    def _store_edits(self, weights: list[Weight]) -> None:
        for peer in self.peers:  # Their calls may have edited a weight that they share with this model.
            peer.edits.store_persistent([weight for weight in weights if peer in weight.runtimes])

    def _return_to_user(self, is_training: bool) -> None:
        self.schedule.pause()

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds the optimizer's step. Ranks that call the same modules have nothing to wait for."""
        return nullcontext()

    # Failures

    def note_failure(self) -> None:
        if self.lookout is not None:
            self.lookout.call_failed()

    def explain(self, error: BaseException) -> None:
        """Raises a clearer error, if this one comes of another rank's failure."""
        if self.lookout is not None:
            self.lookout.explain(error)

    def unwind(self, depth: int = 0) -> None:
        """Ends forwards whose hooks never ran, as after a KeyboardInterrupt."""
        if len(self.running) > depth:
            while len(self.running) > depth:
                self._calls.leave(None)
            if depth == 0:
                self._forward_ended(has_raised=True)

    def abandon(self) -> None:
        """Ends every running and open call, and frees what was gathered for them."""
        self.unwind()
        self.backward.abandon()
        self.schedule.discard()

    def recover(self) -> None:
        """Call this outside backward. It cleans up after a `loss.backward()` that raised, which nothing could then."""
        self.backward.abandon()
        if self.step is not None and self.step.phase not in (Phase.IDLE, Phase.MANAGED):
            self.abandon()
            self.step.fail()

    # The user's own gathers

    def before_user_gather(self, weights: list[Weight]) -> None:
        self.gatherer.wait(weights)  # DeepSpeed would pass over a weight that is in flight, and leave it empty.
        self._store_edits(weights)
        shards.warn_of_lost_writes(missing(weights), shards.WHILE_EMPTY)
        self.streams.wait_for_shards()
        for weight in weights:
            weight.forget_earlier_copy()
            weight.gathered_by_user = True
        self._calls.note_gathered_by_user([weight for weight in weights if not weight.parameter.ds_persist])

    def _expire_user_gathers(self) -> None:
        """Stock frees a weight after its module's next use. Here one that is never partitioned lasts until backward."""
        for weight in self.weights:
            weight.gathered_by_user = False

    def release_all(self) -> bool:
        """Returns False where DeepSpeed has to partition, since there is more to do than to drop the data."""
        self._store_edits(self.weights)
        self._expire_user_gathers()
        self.schedule.release_all()
        self.gatherer.wait(self.weights)
        for weight in self.weights:
            weight.cached = None
            weight.holders.clear()
        gathered = [weight for weight in self.weights if weight.parameter.ds_status is AVAILABLE]
        if any(w.parameter.nvme_swapper or w.parameter.ds_zero_param_process_group for w in self.weights[:1]):
            return False
        self.gatherer.drop(gathered)
        return True


def _priority(runtime: Runtime) -> tuple[bool, bool, int]:
    return bool(runtime.running), bool(runtime.backward.tasks), runtime.called_at
