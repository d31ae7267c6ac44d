"""The state of a step: every gradient reaches the optimizer once, and none that failed or was discarded does."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from zero3_ckpt import _torch
from zero3_ckpt._comm.digest import Collective, Digest
from zero3_ckpt._comm.observers import GradientObserver
from zero3_ckpt._comm.reducer import Reducer, set_grad, zeros_for
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._deepspeed import engines, legacy
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning, ungathered_use
from zero3_ckpt._schedule.reductions import Reductions
from zero3_ckpt._weights import Weight, weight_of


class Phase(Enum):
    """Which backward is running."""

    IDLE = auto()
    MANAGED = auto()  # This engine's `backward`, which scales the loss and asks for the last reduction.
    DIRECT = auto()  # Any other, such as `loss.backward()` or another engine's.
    FLUSH_DEFERRED = auto()  # Still direct. DeepSpeed has asked for the last reduction, but calls are open.
    FAILED = auto()  # A direct one raised. Its gradients are dropped when the engine is next used.


class Contents(Enum):
    """What the step holds, which decides what zero_grad() and step() do."""

    NOTHING = auto()
    UNFINISHED = auto()  # Gradients of a backward that DeepSpeed has not finished. A step now is an error.
    FROM_FORWARD = auto()  # Those of a backward inside a forward, as in a tiled loss. The next backward finishes them.
    MICRO_BATCHES = auto()  # DeepSpeed expects more micro-batches.
    WHOLE_BATCH = auto()  # The next thing that DeepSpeed expects is the optimizer's step.
    FOREIGN = auto()  # Another engine's backward passed through this model, as a generator's does through a critic.
    REMAINS = auto()  # The latest backward raised, and zero_grad() now means to recover from that.


_NOT_REDUCED = (Contents.UNFINISHED, Contents.FROM_FORWARD)


class Step:
    managed: list["Step"] = []  # Those whose `engine.backward` is running. One loss may pass through two engines.

    def __init__(
        self,
        undo: ExitStack,
        engine: engines.Engine,
        streams: Streams,
        digest: Digest,
        observer: GradientObserver,
        in_blocks: set[Weight],
        block_size: int,
        eager_reduce: bool,
    ) -> None:
        self._engine, self.optimizer, self._streams, self._digest = engine, engine.optimizer, streams, digest
        optimizer = self.optimizer
        self._observer = observer
        trained = engines.trained_weights(optimizer)
        dtypes = {weight: legacy.own_reduction_dtype(optimizer, weight) for weight in trained}
        reduce_in_deepspeed = partial(legacy.reduce_in_deepspeed, optimizer)
        self.reducer = Reducer(optimizer, streams, digest, observer, dtypes, reduce_in_deepspeed)
        self.reduce: Callable[[list[Weight]], None] = self.reducer.reduce
        bucket_size = int(optimizer.reduce_bucket_size)
        self._reductions = Reductions(lambda weights: self.reduce(weights), trained, block_size, bucket_size)
        self.notice_backward: Callable[[], object] = lambda: None
        self.wait_for_other_ranks: Callable[[], None] = lambda: None
        self.batch_ended: Callable[[], None] = lambda: None

        # Persistent weights outside blocks, up to a block's worth, are reduced last. Their calls cost almost nothing.
        self._reduced_last: dict[Weight, None] = {}
        room = block_size
        for weight in trained:
            if weight.parameter.ds_persist and weight not in in_blocks and weight.size <= room:
                self._reduced_last[weight], room = None, room - weight.size
        self.by_call = {weight for weight in trained if weight not in self._reduced_last}
        # Without eager reduction, a weight is due only when the last of its calls has closed.
        self.counts_calls = not eager_reduce or legacy.needs_whole_gradients(optimizer)
        self._calls_left: Counter[Weight] = Counter()

        self.phase, self._contents = Phase.IDLE, Contents.NOTHING
        self._before_backward = (Contents.NOTHING, 0)
        self._has_micro_batches = self._has_failed = self._zero_grad_is_deferred = self.was_scaled_at_outputs = False
        self._warnings_given: set[str] = set()

        for weight in trained:
            weight.steps.append(self)
            undo.callback(weight.steps.remove, self)
            undo.enter_context(weight.parameter.register_hook(unserializable_hook(partial(self._arriving, weight))))
            undo.enter_context(weight.parameter.register_post_accumulate_grad_hook(partial(self._arrived, weight)))
        legacy.repair_optimizer(undo, optimizer, streams, [weight.parameter for weight in trained])
        Patch.REDUCE.apply(undo, optimizer, lambda _, parameter: self._arrived(weight_of(parameter), parameter))
        Patch.EPILOGUE.apply(undo, optimizer, self._epilogue)
        Patch.ZERO_GRAD.apply(undo, optimizer, self._discard)
        Patch.FLUSH.apply(undo, engine, self._flush)

    # The gradients of a backward

    def claimed(self, weights: Sequence[Weight]) -> list[Weight]:
        """Those whose gradient is this engine's. Autograd gives none to one that was frozen after its forward."""
        return [w for w in weights if w.parameter.requires_grad and (w.steps == [self] or _claimant(w) is self)]

    def may_divert(self, weight: Weight) -> bool:
        """A user's hook has to see the whole gradient. That rank then sends zeros until the weight's last call."""
        return not self.counts_calls and _torch.gradient_hook_count(weight.parameter) <= 2 * len(weight.steps)

    def count_call(self, weights: Sequence[Weight], has_backward: bool) -> None:
        if has_backward:
            self._calls_left.update(weights)

    def opening(self, weights: Sequence[Weight]) -> None:
        self._reductions.opening(weights, may_reduce=not legacy.is_coalescing(self.optimizer))

    def region_opening(self, last_use: Sequence[Weight]) -> None:
        """The region's last call is about to open, so its weights wait for that."""
        self.opening(last_use)
        self._reductions.closed(last_use, ())

    def closed(self, weights: Sequence[Weight], due: Sequence[Weight]) -> None:
        if due:
            self._contents = Contents.UNFINISHED
        if self.counts_calls:
            self._calls_left.subtract(due)
            self._reductions.due_at_the_end(weight for weight in due if self._calls_left[weight] > 0)
            due = [weight for weight in due if self._calls_left[weight] <= 0]
        self._reductions.closed(weights, due)

    def add_share(self, weight: Weight, share: Tensor) -> None:
        self.reducer.add_share(weight, share)

    def _arriving(self, weight: Weight, gradient: Tensor | None) -> Tensor | None:
        parameter = weight.parameter
        if gradient is None or not self.claimed([weight]) or _torch.in_autograd_grad():
            return None
        if gradient.shape != parameter.ds_shape:
            raise ungathered_use([weight.name])
        if not weight.holders:
            self.notice_backward()  # This may be the first sign that a backward is running.
        self._observer.arriving(weight)
        if parameter.grad is not None:
            self._streams.wait_for_gradients([parameter.grad])
        elif parameter.shape != parameter.ds_shape:
            # No open call holds it. Autograd would shape the gradient like the empty parameter, unless it can add.
            set_grad(weight, zeros_for(weight))
        elif _torch.is_view_of_a_live_tensor(gradient):
            # It would wait in `.grad` while it is an activation's gradient too, which fused kernels overwrite.
            return gradient.clone()
        return None

    def _arrived(self, weight: Weight, parameter: Any) -> None:
        if parameter.grad is None or not (weight.steps == [self] or _claimant(weight) is self):
            return
        self._streams.gradient_written()
        self._contents = Contents.UNFINISHED
        if weight in self._reduced_last or self.counts_calls and self._calls_left[weight] > 0:
            self._reductions.due_at_the_end([weight])
        else:
            self._reductions.arrived(weight)

    # The start and end of a backward

    def begin(self, phase: Phase, reduces_in_any_case: bool) -> None:
        """A backward that may write to `.grad` begins. Another rank may get gradients even if this one gets none."""
        self.phase = phase
        if self._zero_grad_is_deferred:
            self._zero_grad_is_deferred = False
            if self._contents is Contents.WHOLE_BATCH and not self._has_micro_batches:
                self.optimizer.zero_grad()
            else:
                self._warn_of_kept_gradients("between two micro-batches")
        if self._contents is Contents.REMAINS:
            self._contents = Contents.MICRO_BATCHES if self._has_micro_batches else Contents.NOTHING
        self._before_backward = (self._contents, self.reducer.count)
        if reduces_in_any_case:
            self._contents = Contents.UNFINISHED

    def task_ended(self, inside_forward: bool) -> None:
        """Finishes a direct backward. DeepSpeed does so only for the first that passes an engine call's outputs."""
        if self.phase is Phase.MANAGED:
            return
        is_unfinished = self._contents is Contents.UNFINISHED
        try:
            if is_unfinished and self.phase is Phase.DIRECT and not inside_forward:
                legacy.finish_direct_backward(self.optimizer)
            must_flush, self.phase = self.phase is Phase.FLUSH_DEFERRED, Phase.IDLE
            if must_flush or (is_unfinished and not inside_forward and self._is_ready_to_flush()):
                self._engine.allreduce_gradients()
        except BaseException:
            self.phase = Phase.FAILED
            raise
        if is_unfinished and inside_forward and not must_flush:
            self._contents = Contents.FROM_FORWARD
        elif is_unfinished and Step.managed and self._contents is not Contents.UNFINISHED:
            self._contents = Contents.FOREIGN
        if not inside_forward:
            self.end()

    def end(self) -> None:
        self.phase, self.was_scaled_at_outputs = Phase.IDLE, False
        legacy.leave_backward(self.optimizer)

    def fail(self) -> None:
        """Drops the gradients of a backward that raised, as far as they can be told from earlier ones."""
        self.end()
        before, reductions = self._before_backward
        has_added, is_reduced = self._contents in _NOT_REDUCED, self.reducer.count != reductions
        if has_added:
            self._drop_unreduced()
            if before is Contents.NOTHING:
                self.optimizer.zero_grad()
        self._contents, self._has_failed = Contents.REMAINS, True
        self._has_micro_batches = before is not Contents.NOTHING
        if has_added and before is not Contents.NOTHING and (is_reduced or before in _NOT_REDUCED):
            self._digest.note(Collective.DISCARD)
            warnings.warn(
                "A backward raised after some of its gradients had been added to those of earlier micro-batches. "
                "Call engine.zero_grad() to discard them all, or this step will use part of the failed batch.",
                Zero3CkptWarning,
                stacklevel=1,
            )

    def _is_ready_to_flush(self) -> bool:
        engine, optimizer = self._engine, self.optimizer
        scaler = optimizer.custom_loss_scaler or getattr(optimizer, "torch_autocast_gradscaler", None)
        needs_scaling = scaler or optimizer.loss_scale != 1 or engine.gradient_accumulation_steps() > 1
        may_reduce = engine.enable_backward_allreduce and not engine.inside_no_sync_ctxt
        return may_reduce and (self.was_scaled_at_outputs or not needs_scaling)

    def _flush(self, flush: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.phase in (Phase.DIRECT, Phase.FLUSH_DEFERRED):
            self.phase = Phase.FLUSH_DEFERRED
        else:
            flush(*args, **kwargs)

    def _epilogue(self, epilogue: Callable[[], None]) -> None:
        if self._contents in _NOT_REDUCED:
            self._reductions.finish(self._reduced_last)
            self._calls_left.clear()
        self.wait_for_other_ranks()
        self._streams.end_reduction()
        epilogue()
        self._observer.backward_finished()
        if self._contents in _NOT_REDUCED:
            is_last = self._engine.is_gradient_accumulation_boundary()
            self._contents = Contents.WHOLE_BATCH if is_last else Contents.MICRO_BATCHES
            if self._before_backward[0] is Contents.FOREIGN:
                self._contents = Contents.FOREIGN
            elif not Step.managed or self in Step.managed:
                self._has_micro_batches |= not is_last
            if self._contents is Contents.WHOLE_BATCH:
                self.batch_ended()

    # After backward

    def zero_grad(self) -> None:
        """The user is about to clear `.grad`. On stock that leaves the reduced shards alone, and loops rely on it."""
        if self._contents is Contents.FROM_FORWARD:
            self.reducer.set_aside()
            self._warn_of_kept_gradients("after a forward that had computed gradients itself")
        elif self._contents in (Contents.UNFINISHED, Contents.FOREIGN, Contents.REMAINS):
            if self._contents is Contents.FOREIGN and self._has_micro_batches:
                self._warn_once(
                    "zero_grad() discarded what another engine's backward left in this one, and with it this step's "
                    "earlier micro-batches. To keep those, freeze this model during the other engine's forward."
                )
            self.optimizer.zero_grad()
        elif self._contents is not Contents.NOTHING:
            self._zero_grad_is_deferred = True  # What comes next will show what the user meant.

    def micro_batch_ended(self) -> None:
        """`engine.step()` was called, so the user counts the gradients as this engine's, whoever ran the backward."""
        if self._contents is Contents.FOREIGN:
            self._contents, self._has_micro_batches = Contents.MICRO_BATCHES, True

    def before_step(self) -> None:
        if self._contents in _NOT_REDUCED:
            raise Zero3CkptError(
                "This step's gradients come from a loss.backward() that DeepSpeed did not see, so it has neither "
                "scaled nor reduced them. Call engine.backward(loss) in its place."
            )
        if self._zero_grad_is_deferred:
            self._warn_of_kept_gradients("between backward and step")
        if self._contents is Contents.NOTHING or self._has_failed:
            self._engine.allreduce_gradients()  # No finished backward has handed these shards to the optimizer.

    def clear(self) -> None:
        self._contents = Contents.NOTHING
        self._has_micro_batches = self._has_failed = self._zero_grad_is_deferred = False

    def _discard(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        had_failed = self._has_failed
        if self._contents in _NOT_REDUCED:
            self._drop_unreduced()
        if self.reducer.count != self.reducer.count_when_empty:
            self._digest.note(Collective.DISCARD)
        self.reducer.count_when_empty = self.reducer.count
        zero_grad(*args, **kwargs)
        self._observer.cleared()
        self.clear()
        self._has_failed = had_failed

    def _drop_unreduced(self) -> None:
        self._reductions.discard()
        self.reducer.drop()
        self._calls_left.clear()

    def _warn_of_kept_gradients(self, when: str) -> None:
        self._warn_once(
            f"zero_grad() was called {when}, and the gradients were kept, as they are on stock ZeRO-3. To discard "
            "them, call engine.optimizer.zero_grad(). Otherwise remove the call: engine.step() clears gradients."
        )

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings_given:
            self._warnings_given.add(message)
            warnings.warn(message, Zero3CkptWarning, stacklevel=1)


def _claimant(weight: Weight) -> Step:
    """Of several engines that train a weight, the one whose backward is running gets the gradient."""
    return max(reversed(weight.steps), key=lambda step: (step.phase is Phase.MANAGED, step.phase is not Phase.IDLE))
