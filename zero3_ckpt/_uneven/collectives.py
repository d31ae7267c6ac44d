"""Turns one engine's gathers and reductions into requests, and has it serve the other ranks while it waits."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.param import AVAILABLE, ShardedParam, in_batches, missing, size_of
from zero3_ckpt._core.self_check.checker import SelfCheck
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._uneven.negotiation import Negotiation, Point


class NegotiatedCollectives(Collectives):
    """Asks the other ranks before each collective, and stops at each `Point` until they have come there too."""

    ranks_call_alike = False

    def __init__(
        self,
        negotiation: Negotiation,
        undo: ExitStack,
        weights: list[ShardedParam],
        sizes: Sizes,
        gatherer: Gatherer,
        reducer: Reducer | None,
        self_check: SelfCheck,
    ) -> None:
        super().__init__(gatherer, reducer, self_check)
        self.calls_ended = 0
        self._negotiation = negotiation
        self.weights = sorted(weights, key=operator.attrgetter("index"))
        self._wanted: set[ShardedParam] = set()  # What this rank itself is asking to gather.
        self._to_reduce: dict[ShardedParam, None] = {}  # What it has yet to ask to reduce.
        self._batch_size = sizes.scratch
        self._has_gathered = False  # It has done so since the last evaluation.
        self._is_in_backward = False  # From the point BACKWARD_BEGINS to BACKWARD_ENDED.
        self._discards = 0  # Those that are not yet in the log.
        negotiation.join(undo, self)

    def start_gather(self, weights: list[ShardedParam]) -> None:
        self._request(weights)

    def gather_exactly(self, weights: Iterable[ShardedParam]) -> None:
        if absent := missing(weights):
            self._request(absent)
            self.gatherer.wait(absent)
            self.gatherer.streams.synchronize()

    def reduce(self, weights: list[ShardedParam]) -> None:
        """Reductions travel with the next gather's request, unless a block of gradients is waiting."""
        self._to_reduce.update(dict.fromkeys(weights))
        if size_of(self._to_reduce) > self._batch_size:
            self._request([])

    def before_user_gather(self, weights: list[ShardedParam]) -> None:
        """DeepSpeed would gather what this rank lacks, and another rank may lack something else."""
        self.gather_exactly(weights)

    def loop_ended(self) -> None:
        self._negotiation.serve_until(Point.LOOP_ENDED)

    def before_meeting(self) -> bool:
        if self._negotiation.failure is not None:
            return True  # No rank serves any more, but all may still save.
        self._negotiation.serve_and_explain(Point.MEETING)
        return not self._negotiation.is_any_rank_further

    def forward_ended(self, is_evaluation: bool) -> None:
        """Ranks end their calls at different times, so the negotiation chooses the moment for the self-check."""

    def forward_failed(self) -> None:
        """The next round shows whether the other ranks have failed too."""

    def backward_failed(self) -> None:
        """The next round shows whether the other ranks have failed too."""

    def returning_to_user(self, is_training: bool) -> None:
        self.calls_ended += 1
        needs_gathers = not all(weight.parameter.ds_persist for weight in self.weights)
        if needs_gathers and not self._is_in_backward:
            self._negotiation.serve_until(Point.TRAINING_CALL_ENDED if is_training else Point.CALL_ENDED)

    def backward_begins(self) -> None:
        """No rank may be asked to reduce sooner, because its loop may yet call zero_grad()."""
        self._negotiation.serve_until(Point.BACKWARD_BEGINS)
        self._log_discards()
        self._is_in_backward = True
        super().backward_begins()

    def backward_ends(self) -> None:
        if self._to_reduce:
            self._request([])
        if self._is_in_backward:
            self._negotiation.serve_until(Point.BACKWARD_ENDED)
            self._is_in_backward = False
        super().backward_ends()

    def gradients_discarded(self) -> None:
        """Ranks do this after different numbers of gathers, so it is logged where they next meet."""
        self._discards += 1

    def _log_discards(self) -> None:
        for _ in range(self._discards):
            super().gradients_discarded()
        self._discards = 0

    def abandon(self) -> None:
        self._to_reduce.clear()
        self._is_in_backward = False

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._negotiation.serve_until(Point.STEP)
        self._log_discards()
        with self._negotiation.lockstep():
            yield

    def _request(self, gather: list[ShardedParam]) -> None:
        """Asks for this gather, and for the reductions that are waiting."""
        self._wanted = set(gather)
        try:
            self._negotiation.request(self, gather, list(self._to_reduce))
        finally:
            self._wanted = set()

    # What the `Negotiation` calls once the ranks have agreed

    @outside_modes
    def serve(self, gather: list[ShardedParam], reduce: list[ShardedParam]) -> None:
        if reduce and self.reducer is not None:
            for weight in reduce:
                self._to_reduce.pop(weight, None)
            self.reducer.reduce(reduce)
        # Many ranks may each want another block, and only one block's worth should be here at a time.
        for batch in in_batches(gather, self._batch_size):
            self._gather(batch)
            self._has_gathered = True

    def call_ended(self, is_training: bool) -> None:
        if self._has_gathered and not (is_training and self.reducer is not None):
            self._has_gathered = False
            self.gatherer.wait_for_all()
            # The rounds have made every rank gather the same weights, so the ranks' hashes need no comparing.
            self.self_check.call_ended(has_gathered=False, is_evaluation=True)

    def _gather(self, batch: list[ShardedParam]) -> None:
        gatherer = self.gatherer
        for_others = [weight for weight in batch if weight not in self._wanted]
        gatherer.wait(for_others)
        new = [weight for weight in for_others if weight.parameter.ds_status is not AVAILABLE]
        with ExitStack() as stack:
            # Only what is missing can be gathered, so what this rank already has is put aside for the moment.
            for weight in for_others:
                if weight.parameter.ds_status is AVAILABLE:
                    stack.enter_context(weight.put_aside())
            gatherer.start(batch)
            gatherer.wait(for_others)
        gatherer.free_even_if_held([weight for weight in new if not weight.parameter.ds_persist])
        if any(weight.parameter.ds_persist for weight in new):
            gatherer.streams.synchronize()  # Any stream may read these, with no call to wait for them.
