"""The points at which one model's training needs the other ranks."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.observers import Observer
from zero3_ckpt._core.param import ShardedParam, missing
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.self_check.checker import SelfCheck


class Collectives:
    """Issues each collective at once, which is right for ranks that call the same modules.

    The prefetcher, the gradient sync and the model's state come here for whatever all ranks have to do together.
    `_uneven/` has a subclass that negotiates first, and that uses the methods which do nothing here.
    """

    ranks_call_alike = True

    def __init__(self, gatherer: Gatherer, reducer: Reducer | None, self_check: SelfCheck) -> None:
        self.gatherer = gatherer
        self.reducer = reducer
        self.self_check = self_check
        self.observers: list[Observer] = []
        self._log = gatherer.rank_check.log
        self._failure_watch = gatherer.rank_check.failure_watch
        self._collectives_before_call = 0
        self._gathers_before_call = 0

    # Weights and gradients

    def start_gather(self, weights: list[ShardedParam]) -> None:
        for observer in self.observers:
            observer.before_gather(weights)
        self.gatherer.start(weights)

    def gather_exactly(self, weights: Iterable[ShardedParam]) -> None:
        """Gathers those that are missing for readers that are no call, and waits for them."""
        if absent := missing(weights):
            for observer in self.observers:
                observer.before_gather(absent)
            self.gatherer.gather_exactly(absent)

    def reduce(self, weights: list[ShardedParam]) -> None:
        assert self.reducer is not None
        for observer in self.observers:
            observer.before_reduction(weights)
        self.reducer.reduce(weights)

    def before_user_gather(self, weights: list[ShardedParam]) -> None:
        """The user's code is about to gather these missing weights through DeepSpeed."""

    def loop_ended(self) -> None:
        """The user's code is done with something that ranks may take different numbers of calls for."""

    def before_meeting(self) -> bool:
        """This rank is about to wait for all others. Returns False if one is known to have gone past this point."""
        return True

    # The model's outermost forward

    def forward_began(self) -> None:
        self._collectives_before_call = self._log.length
        self._gathers_before_call = self._log.gathers

    def forward_ended(self, is_evaluation: bool) -> None:
        """Compares the ranks. A call that needed no other rank leaves no trace, so one rank may make it alone."""
        if self._log.length != self._collectives_before_call:
            has_gathered = self._log.gathers != self._gathers_before_call
            self.self_check.call_ended(has_gathered, is_evaluation)

    def forward_failed(self) -> None:
        """A forward may raise on one rank after its last gather, as when the loss runs out of memory.

        A loop then tells all ranks to skip the batch, in a collective of its own, while the others still wait for this
        rank in `forward_ended`. So if that is where they are, this rank catches up.
        """
        self._failure_watch.note_failure()
        has_communicated = self._log.length != self._collectives_before_call
        is_checked = self._log.gathers != self._gathers_before_call or self.self_check.weights.is_on
        if has_communicated and is_checked and self._failure_watch.others_go_on_to(Collective.CALL_CHECK):
            self.forward_ended(is_evaluation=False)

    def returning_to_user(self, is_training: bool) -> None:
        """A forward or a backward has released its weights, and the user's code is about to go on."""

    # Backward and the step

    def backward_begins(self) -> None:
        self.self_check.backward_began()

    def backward_ends(self) -> None:
        """Every reduction of this backward has been asked for."""
        self.gatherer.streams.end_reduction()

    def backward_failed(self) -> None:
        self._failure_watch.note_failure()

    def gradients_discarded(self) -> None:
        """Every rank has to drop reduced gradients alike."""
        self.gatherer.rank_check.note(Collective.DISCARD)

    def abandon(self) -> None:
        """The running forward or backward is given up."""

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Surrounds the optimizer's step."""
        yield
