"""Makes sure that every gradient reaches the optimizer once, and that none does which failed or was discarded.

[Note: overflows]
A dynamic loss scale overflows on purpose. If a loop could drop each batch whose gradients are not finite, the scale
would never fall, and no later batch would train. And a loop that looks at its own rank's loss drops the batch on that
rank alone. So with a loss scale, all ranks learn of an overflow as the batch's last backward ends. Every `zero_grad()`
of that batch is put off, so that a step still sees the overflow on all ranks. If no step follows, the scale falls all
the same, provided that every rank's loss was finite.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from zero3_ckpt._compat import engines, releases, torch_internals
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gradients.grad_sync import GradSync
from zero3_ckpt._core.gradients.step_state import NOT_REDUCED, ZERO_GRAD, Contents, Event, Phase, ZeroGrad
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning

# The steps of the engines whose `backward` method is running. One loss may pass through several engines.
_managed: list["Step"] = []


# A loop that discards its gradients before each of this many first steps is not just dropping bad batches.
_FIRST_STEPS = 3


class Overflow(Enum):
    """Why a batch's gradients are not finite."""

    OF_THE_SCALE = auto()
    OF_THE_LOSS = auto()  # Some rank's loss was not finite either, so a lower scale would not help.


class GradientViews:
    """What the user's code sees in `.grad`. `_optimizer/` has a subclass, and this one shows nothing."""

    def before_backward(self) -> None:
        """Gradients are about to be added to the shards."""

    def backward_finished(self) -> None:
        """They are all there."""

    def find_overflow(self, even_without_a_scale: bool = False) -> Overflow | None:
        """Looks at all ranks' gradients, if they have a loss scale. Every rank has to call this."""

    def cleared(self) -> None:
        """The shards count as empty."""


class Step:
    """Owns what one engine does with its gradients when a backward begins, ends or raises, and up to the step.

    `BackwardCalls` reports autograd's runs, and the wrappers in `_engine/training.py` report the rest.
    """

    def __init__(self, engine: engines.Engine, grad_sync: GradSync, collectives: Collectives) -> None:
        self.grad_sync = grad_sync
        self.state = grad_sync.state
        self._engine = engine
        self._optimizer = engine.optimizer
        self._reducer = grad_sync.reducer
        self._collectives = collectives

        self._contents_before_backward = Contents.NOTHING
        self._reductions_before_backward = 0
        self._reductions_when_empty = 0
        self._was_scaled_at_outputs = False  # DeepSpeed's hooks on the engine's outputs have seen this backward.
        self._has_micro_batches = False  # The shards hold gradients of earlier micro-batches of this step.
        self._has_failed = False  # A backward has raised since the last step.
        self._deferred_zero_grad: str | None = None  # This names the call, for an error.
        self.zeroed_by: str | None = None  # This names a call that has left only zeros in the shards.
        self.overflow: Overflow | None = None  # That of the finished batch. See [Note: overflows].
        self.count = 0  # The steps that the optimizer has taken.
        self._discarded_steps = 0
        self._steps_with_overflow = 0
        self.views = GradientViews()
        self._warnings_given: set[str] = set()

    # The start and end of a backward

    @contextmanager
    def managed_backward(self) -> Iterator[None]:
        """Surrounds `engine.backward`. Its caller has to call `expect_gradients` first, and `fail` on an error."""
        _managed.append(self)
        self.state.apply(Event.MANAGED_BEGAN)
        try:
            yield
        finally:
            _managed.remove(self)
            self._end()

    def task_began(self) -> None:
        """Autograd has reached this model, in a run that is not nested in another."""
        if self.state.phase is Phase.FAILED:
            self.fail()
        if self.state.phase is Phase.IDLE:
            self.state.apply(Event.DIRECT_BEGAN)
            if not torch_internals.in_autograd_grad():
                self.expect_gradients()

    def expect_gradients(self) -> None:
        """A backward that may write to `.grad` begins."""
        self.finish_discarding()
        self.state.apply(Event.GRADIENTS_EXPECTED)
        self._contents_before_backward = self.state.contents
        self._reductions_before_backward = self._reducer.count
        if self.state.phase is Phase.MANAGED or not self._collectives.ranks_call_alike:
            self.state.apply(Event.REDUCTION_NEEDED)  # Another rank may get gradients even if this one gets none.
        self._collectives.backward_begins()

    def finish_discarding(self) -> None:
        """Another backward is to come, which shows what a `zero_grad()` has meant. This may change the loss scale."""
        self.views.before_backward()
        starts_afresh = self.state.contents is Contents.WHOLE_BATCH and (self.overflow or not self._has_micro_batches)
        if starts_afresh and self._deferred_zero_grad:
            self.discard()  # The loop has skipped its step.
        elif self._deferred_zero_grad:
            self._warn_of_kept_gradients("between two micro-batches")
        self._deferred_zero_grad = self.zeroed_by = None

    def task_raised(self) -> None:
        """This runs in a finalizer, which must not raise or warn. So `fail` follows when the engine is next used."""
        self.state.apply(Event.RAISED)

    def task_ended(self, inside_forward: bool) -> None:
        """Finishes a direct backward. DeepSpeed does so only for the first that passes an engine call's outputs."""
        state = self.state
        if state.phase is Phase.MANAGED:
            return
        is_unfinished = state.contents is Contents.UNFINISHED
        should_finish = is_unfinished and not inside_forward
        try:
            if should_finish and state.phase is Phase.DIRECT:
                releases.finish_direct_backward(self._optimizer)
            was_flush_requested = state.phase is Phase.FLUSH_DEFERRED
            state.apply(Event.ENDED)
            if was_flush_requested or (should_finish and self._is_ready_to_flush()):
                self._engine.allreduce_gradients()
        except BaseException:
            state.apply(Event.RAISED)
            raise
        if inside_forward and not was_flush_requested:
            state.apply(Event.ENDED_INSIDE_FORWARD)
        elif is_unfinished and _managed:
            state.apply(Event.FOREIGN_FINISHED)
        if not inside_forward:
            self._end()

    def fail(self) -> None:
        """Drops the gradients of a backward that raised, as far as they can be told from those of earlier ones.

        What has not been reduced is dropped. What has been is in the shards, which are cleared if this was the step's
        first backward. Otherwise they keep it beside the earlier micro-batches, until the user calls zero_grad().
        """
        self._end()
        before = self._contents_before_backward
        was_first = before is Contents.NOTHING
        has_added = self.state.contents in NOT_REDUCED
        has_reduced = self._reducer.count != self._reductions_before_backward
        if has_added:
            self.grad_sync.drop_unreduced()
            if was_first:
                self._optimizer.zero_grad()
        self.state.apply(Event.FIRST_DROPPED if was_first else Event.LATER_DROPPED)
        self._has_failed = True
        self._has_micro_batches = not was_first
        if has_added and not was_first and (has_reduced or before in NOT_REDUCED):
            self._collectives.gradients_discarded()
            warnings.warn(
                "A backward raised after some of its gradients had been added to those of earlier micro-batches. "
                "Call engine.zero_grad() to discard them all, or this step will use part of the failed batch.",
                Zero3CkptWarning,
                stacklevel=1,
            )

    def _end(self) -> None:
        self.state.apply(Event.ENDED)
        self._was_scaled_at_outputs = False
        releases.leave_backward(self._optimizer)

    def _is_ready_to_flush(self) -> bool:
        engine = self._engine
        optimizer = self._optimizer
        scaler = optimizer.custom_loss_scaler or getattr(optimizer, "torch_autocast_gradscaler", None)
        needs_scaling = scaler or optimizer.loss_scale != 1 or engine.gradient_accumulation_steps() > 1
        may_reduce = engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt
        return may_reduce and (self._was_scaled_at_outputs or not needs_scaling)

    # These wrap methods of DeepSpeed's, each of which is passed in first.

    def scale_output_gradient(self, scale: Callable[[Any], Any], gradient: Any) -> Any:
        """DeepSpeed divides by the accumulation steps here, which is right for `loss.backward()` alone."""
        if torch_internals.in_autograd_grad():
            return gradient
        self._was_scaled_at_outputs = True
        return gradient if _managed else scale(gradient)

    def flush(self, flush: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """In a direct backward, DeepSpeed asks for the last reduction while calls are open. `task_ended` makes it."""
        self.state.apply(Event.FLUSH_REQUESTED)
        if self.state.phase is not Phase.FLUSH_DEFERRED:
            flush(*args, **kwargs)

    def finish_backward(self, epilogue: Callable[[], None]) -> None:
        """Reduces what is left, and has DeepSpeed hand the shards to the optimizer."""
        state = self.state
        has_new_gradients = state.contents in NOT_REDUCED
        if has_new_gradients:
            self.grad_sync.reduce_the_rest()
        self._collectives.backward_ends()
        epilogue()
        self._reducer.observer.backward_finished()
        self.views.backward_finished()
        if not has_new_gradients:
            return
        is_last = self._engine.is_gradient_accumulation_boundary()
        state.apply(Event.BATCH_FINISHED if is_last else Event.MICRO_BATCH_FINISHED)
        is_own = not _managed or self in _managed
        if is_own and is_last:
            self.overflow = self.views.find_overflow()
        if self._contents_before_backward is Contents.FOREIGN:
            state.apply(Event.FOREIGN_FINISHED)
        elif is_own and not is_last:
            self._has_micro_batches = True

    def optimizer_zero_grad(self, zero_grad: Callable[[], None]) -> None:
        """The ZeRO optimizer's own zero_grad() discards every gradient, reduced or not."""
        if self.overflow and self.state.contents is Contents.WHOLE_BATCH:
            self._deferred_zero_grad = "the optimizer's zero_grad()"
            return
        if self.state.contents in NOT_REDUCED:
            self.grad_sync.drop_unreduced()
        if self._reducer.count != self._reductions_when_empty:
            self._collectives.gradients_discarded()
        self._reductions_when_empty = self._reducer.count
        self._forget_overflow()
        self.views.cleared()
        zero_grad()
        self._reducer.shards_cleared()
        self._reducer.observer.cleared()
        self._clear()

    def discard(self) -> None:
        """Drops every gradient at once, even those of a batch that has overflowed."""
        self._forget_overflow()
        self._optimizer.zero_grad()

    def _forget_overflow(self) -> None:
        if self.overflow is Overflow.OF_THE_SCALE:
            engines.lower_loss_scale(self._optimizer)
        self.overflow = None

    # After backward

    def has_finished_gradients(self) -> bool:
        """Whether the shards have all of them, so that `.grad` can stand for the shards."""
        return self.state.phase is Phase.IDLE and self.state.contents not in NOT_REDUCED

    def is_discarding(self) -> bool:
        """Whether a zero_grad() has followed the step's last backward."""
        return self._deferred_zero_grad is not None and self.state.contents is Contents.WHOLE_BATCH

    def zero_grad(self, call: str) -> None:
        """The user is about to clear every `.grad`, in the way that `call` names."""
        action = ZERO_GRAD[self.state.contents]
        if action is ZeroGrad.SET_ASIDE:
            self._reducer.set_aside()
            self._warn_of_kept_gradients("after a forward that had computed gradients itself")
        elif action is ZeroGrad.DISCARD:
            if self.state.contents is Contents.FOREIGN and self._has_micro_batches:
                self._warn_once(
                    "zero_grad() discarded what another engine's backward left in this one, and with it this step's "
                    "earlier micro-batches. To keep those, freeze this model during the other engine's forward."
                )
            self._optimizer.zero_grad()
        elif action is ZeroGrad.DEFER:
            self._deferred_zero_grad = call
        elif self._reducer.reduced:
            self._optimizer.zero_grad()  # The user's code has assigned these.
        else:
            self.views.cleared()

    def keep_gradients(self) -> None:
        """Takes back a `zero_grad` that has followed the last backward."""
        self._deferred_zero_grad = None

    def micro_step(self) -> None:
        """`engine.step()` was called, which may or may not lead to the optimizer's step."""
        if self.state.contents is Contents.FOREIGN:
            self._has_micro_batches = True
        self.state.apply(Event.MICRO_STEP)

    def before_step(self) -> None:
        if self.state.contents in NOT_REDUCED:
            raise Zero3CkptError(
                "This step's gradients come from a loss.backward() that DeepSpeed did not see, so it has neither "
                "scaled nor reduced them. Call engine.backward(loss) in its place."
            )
        if self.overflow:
            self._steps_with_overflow += 1
            self.keep_gradients()
        elif call := self._deferred_zero_grad or self.zeroed_by:
            self._count_discarded_step(call)
        if self._deferred_zero_grad:
            self._optimizer.zero_grad()
        if self.state.contents is Contents.NOTHING or self._has_failed:
            self._engine.allreduce_gradients()  # No finished backward has handed these shards to the optimizer.

    def _count_discarded_step(self, call: str) -> None:
        if self.count - self._steps_with_overflow == self._discarded_steps == _FIRST_STEPS - 1:
            raise Zero3CkptError(
                f"In each of the first {_FIRST_STEPS} steps, {call} has discarded the gradients between the backward "
                "and the step, so nothing has been trained. Stock ZeRO-3 ignores that call. Remove it: engine.step() "
                "clears the gradients."
            )
        self._discarded_steps += 1

    def stepping(self) -> None:
        """All checks have passed, and the optimizer is about to use the gradients."""
        self.count += 1
        self._optimizer.overflow = False  # `ScriptStep` may have set it, and older releases reset it only in fp16.
        self._clear()
        self._has_failed = False
        self.grad_sync.forget_calls()

    def was_skipped(self) -> bool:
        """Whether the optimizer's last step met an overflow."""
        return self._optimizer.overflow

    def _clear(self) -> None:
        self.state.apply(Event.CLEARED)
        self.overflow = None
        self._has_micro_batches = False
        self._deferred_zero_grad = None
        self.zeroed_by = None

    def _warn_of_kept_gradients(self, when: str) -> None:
        self._warn_once(
            f"zero_grad() was called {when}, and the gradients were kept, as they are on stock ZeRO-3. To discard "
            "them, call engine.optimizer.zero_grad(). Otherwise remove the call: engine.step() clears gradients."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, Zero3CkptWarning, stacklevel=1)
