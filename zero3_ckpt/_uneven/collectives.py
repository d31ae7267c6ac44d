"""Turns one engine's gathers and reductions into requests, and has it serve the other ranks while it waits."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.param import ShardedParam, missing, size_of
from zero3_ckpt._core.self_check.checker import SelfCheck
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._uneven.negotiation import Negotiation, Point
from zero3_ckpt._uneven.participant import Participant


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
        self._participant = Participant(weights, gatherer, reducer, self_check, sizes.scratch)
        self._most_waiting = sizes.scratch
        self._is_in_backward = False  # From the point BACKWARD_BEGINS to BACKWARD_ENDED.
        negotiation.join(undo, self._participant)

    def start_gather(self, weights: list[ShardedParam]) -> None:
        self._request(weights)

    def gather_exactly(self, weights: Iterable[ShardedParam]) -> None:
        if absent := missing(weights):
            self._request(absent)
            self.gatherer.wait(absent)
            self.gatherer.streams.synchronize()

    def reduce(self, weights: list[ShardedParam]) -> None:
        """Reductions travel with the next gather's request, unless a block of gradients is waiting."""
        self._participant.to_reduce.update(dict.fromkeys(weights))
        if size_of(self._participant.to_reduce) > self._most_waiting:
            self._request([])

    def before_user_gather(self, weights: list[ShardedParam]) -> None:
        """DeepSpeed would gather what this rank lacks, and another rank may lack something else."""
        self.gather_exactly(weights)

    def loop_ended(self) -> None:
        self._negotiation.serve_until(Point.LOOP_ENDED)

    def before_meeting(self) -> bool:
        if self._negotiation.failure is not None:
            return True  # No rank serves any more, but all may still save.
        self._negotiation.serve_until(Point.MEETING)
        return not self._negotiation.is_any_rank_further

    def forward_ended(self, is_evaluation: bool) -> None:
        """Ranks end their calls at different times, so the negotiation chooses the moment for the self-check."""

    def forward_failed(self) -> None:
        """The next round shows whether the other ranks have failed too."""

    def backward_failed(self) -> None:
        """The next round shows whether the other ranks have failed too."""

    def returning_to_user(self, is_training: bool) -> None:
        self.calls_ended += 1
        needs_gathers = not all(weight.parameter.ds_persist for weight in self._participant.weights)
        if needs_gathers and not self._is_in_backward:
            self._negotiation.serve_until(Point.TRAINING_CALL_ENDED if is_training else Point.CALL_ENDED)

    def backward_begins(self) -> None:
        """No rank may be asked to reduce sooner, because its loop may yet call zero_grad()."""
        self._negotiation.serve_until(Point.BACKWARD_BEGINS)
        self._is_in_backward = True
        super().backward_begins()

    def backward_ends(self) -> None:
        if self._participant.to_reduce:
            self._request([])
        if self._is_in_backward:
            self._negotiation.serve_until(Point.BACKWARD_ENDED)
            self._is_in_backward = False
        super().backward_ends()

    def abandon(self) -> None:
        self._participant.to_reduce.clear()
        self._is_in_backward = False

    @contextmanager
    def stepping(self) -> Iterator[None]:
        self._negotiation.serve_until(Point.STEP)
        with self._negotiation.lockstep():
            yield

    def _request(self, gather: list[ShardedParam]) -> None:
        """Asks for this gather, and for the reductions that are waiting."""
        self._participant.wanted = set(gather)
        try:
            self._negotiation.request(self._participant, gather, list(self._participant.to_reduce))
        finally:
            self._participant.wanted = set()
