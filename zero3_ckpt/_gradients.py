"""The state of a step: every gradient reaches the optimizer once, and none that failed or was discarded does."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any

from torch import Tensor

from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.buckets import Buckets
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._lifetime.records import Shares
from zero3_ckpt._schedule.reductions import Reductions
from zero3_ckpt._weights import Weight


class Step(Enum):
    EMPTY = auto()  # No gradient has arrived since the last step.
    PENDING = auto()  # Some have arrived since DeepSpeed last finished a backward. A step now is an error.
    FLUSHED = auto()  # All that have arrived are reduced into the shards.


class Failure(Enum):
    NONE = auto()
    FRESH = auto()  # The latest backward raised, and zero_grad() now means to recover from that.
    EARLIER = auto()  # A backward of this step raised, and the loop has gone on.


class Source(Enum):
    """Where the gradients in the shards came from, which decides what zero_grad() does to them."""

    LAST_MICRO_BATCH = auto()  # The next thing that DeepSpeed expects is the optimizer's step.
    ACCUMULATION = auto()  # DeepSpeed expects more micro-batches.
    OTHER_ENGINE = auto()  # Its backward passed through this model, as a generator's does through a critic.


class Gradients:
    def __init__(
        self, undo: ExitStack, engine: engines.Engine, buckets: Buckets, block_size: int, eager_reduce: bool
    ) -> None:
        self._engine, self._optimizer, self._buckets = engine, engine.optimizer, buckets
        self._is_eager = eager_reduce and not buckets.needs_whole_gradients
        self._reductions = Reductions(buckets.add, block_size)
        self._reduced_last = self._assign_weights(block_size)
        self.state, self._failure = Step.EMPTY, Failure.NONE
        self._state_before_backward, self._reductions_before_backward = Step.EMPTY, 0
        self._sources: set[Source] = set()
        self._zero_grad_is_deferred = False
        self._warnings_given: set[str] = set()
        Patch.EPILOGUE.apply(undo, self._optimizer, self._epilogue)
        Patch.ZERO_GRAD.apply(undo, self._optimizer, self._discard)

    def _assign_weights(self, block_size: int) -> dict[Weight, None]:
        """Returns the weights that are reduced once, after backward. The others are reduced as their calls close.

        Those are persistent ones, up to a block's worth of gradients. Their calls then cost almost nothing.
        """
        reduced_last: dict[Weight, None] = {}
        room = block_size
        for weight in self._buckets.trained:
            if weight.persistent and weight.size <= room:
                reduced_last[weight], room = None, room - weight.size
            else:
                weight.reduced_by_call = self._is_eager or self._buckets.is_in_leaf_module(weight)
        return reduced_last

    # During backward

    def may_divert(self, weight: Weight) -> bool:
        """A user's hook has to see the whole gradient. That rank then sends zeros until the weight's last call."""
        return self._is_eager and not self._buckets.has_users_hooks(weight)

    def opening(self, weights: Sequence[Weight]) -> None:
        self._reductions.opening(weights)

    def share_computed(self, earlier: Tensor | None) -> None:
        self._buckets.share_computed(earlier)

    def closed(self, weights: Sequence[Weight], due: Sequence[Weight], shares: Shares) -> None:
        self._reductions.closed(weights, due)
        if due:
            self.state = Step.PENDING
            while shares:
                weight, share = shares.popitem()
                if share is not None:
                    self._buckets.add_share(weight, share)

    def arrived(self, weight: Weight) -> None:
        self.state = Step.PENDING
        if weight not in self._reduced_last:
            self._reductions.arrived(weight)

    def backward_began(self, reduces_in_any_case: bool) -> None:
        if self._zero_grad_is_deferred:
            self._zero_grad_is_deferred = False
            if Source.ACCUMULATION in self._sources:
                self._warn_of_kept_gradients("between two micro-batches")
            else:
                self._optimizer.zero_grad()
        if self._failure is Failure.FRESH:
            self._failure = Failure.EARLIER
        self._state_before_backward, self._reductions_before_backward = self.state, self._buckets.reductions
        if reduces_in_any_case:
            self.state = Step.PENDING

    def backward_ended(self, by_other_engine: bool) -> None:
        self._reductions.finish()
        if by_other_engine and self.state is Step.PENDING:
            self._sources.add(Source.OTHER_ENGINE)

    def backward_failed(self) -> None:
        self._failure, before = Failure.FRESH, self._state_before_backward
        self._reductions.discard()
        if self.state is not Step.PENDING:
            return
        is_separable = before is not Step.PENDING and self._buckets.reductions == self._reductions_before_backward
        self._buckets.drop()
        if before is Step.EMPTY:
            self._optimizer.zero_grad()
            return
        self.state = Step.FLUSHED
        if not is_separable:
            warnings.warn(
                "A backward raised after some of its gradients had been added to those of earlier micro-batches. "
                "Call engine.zero_grad() to discard them all, or this step will use part of the failed batch.",
                Zero3CkptWarning,
                stacklevel=1,
            )

    # After backward

    def zero_grad(self) -> None:
        """The user has cleared `.grad`. On stock that leaves the reduced shards alone, and loops rely on it."""
        if self.state is Step.PENDING or self._failure is Failure.FRESH or Source.OTHER_ENGINE in self._sources:
            if {Source.OTHER_ENGINE, Source.ACCUMULATION} <= self._sources:
                self._warn_once(
                    "zero_grad() discarded what another engine's backward left in this one, and with it this step's "
                    "earlier micro-batches. To keep those, freeze this model during the other engine's forward."
                )
            self._optimizer.zero_grad()
        elif self.state is Step.FLUSHED:
            self._zero_grad_is_deferred = True  # What comes next will show what the user meant.

    def before_step(self) -> None:
        if self.state is Step.PENDING:
            raise Zero3CkptError(
                "This step's gradients come from a loss.backward() that DeepSpeed did not see, so it has neither "
                "scaled nor reduced them. Call engine.backward(loss) in its place."
            )
        if self._zero_grad_is_deferred:
            self._warn_of_kept_gradients("between backward and step")
        if self.state is Step.EMPTY or self._failure is not Failure.NONE:
            self._engine.allreduce_gradients()  # No finished backward has handed these shards to the optimizer.

    def stepped(self) -> None:
        self._clear()
        self._failure = Failure.NONE

    def _epilogue(self, epilogue: Callable[[], None]) -> None:
        if self.state is Step.PENDING:
            self._reductions.finish()
            self._buckets.add(list(self._reduced_last))
            is_last = self._engine.is_gradient_accumulation_boundary()
            if Source.OTHER_ENGINE not in self._sources:
                self._sources.add(Source.LAST_MICRO_BATCH if is_last else Source.ACCUMULATION)
        epilogue()
        if self.state is Step.PENDING:
            self.state = Step.FLUSHED

    def _discard(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._buckets.is_empty():
            self._buckets.drop()  # Stock leaves them listed without a gradient, and crashes.
        zero_grad(*args, **kwargs)
        self._clear()
        if self._failure is Failure.FRESH:
            self._failure = Failure.EARLIER

    def _clear(self) -> None:
        self.state, self._zero_grad_is_deferred = Step.EMPTY, False
        self._sources.clear()

    def _warn_of_kept_gradients(self, when: str) -> None:
        self._warn_once(
            f"zero_grad() was called {when}, and the gradients were kept, as they are on stock ZeRO-3. To discard "
            "them, call engine.optimizer.zero_grad(). Otherwise remove the call: engine.step() clears gradients."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, Zero3CkptWarning, stacklevel=1)


class NoGradients:
    """Takes the place of `Gradients` for an engine without an optimizer."""

    def may_divert(self, weight: Weight) -> bool:
        return False

    def opening(self, weights: Sequence[Weight]) -> None:
        pass

    def share_computed(self, earlier: Tensor | None) -> None:
        pass

    def closed(self, weights: Sequence[Weight], due: Sequence[Weight], shares: Shares) -> None:
        pass
