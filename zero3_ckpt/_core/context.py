"""What all engines on one set of ranks share."""

import weakref
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.ranks.log import CollectiveLog
from zero3_ckpt._core.ranks.rank_check import FailureWatch, RankCheck
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._errors import Zero3CkptError


class CommContext:
    """Owns the log of collectives and the list of engines of one set of ranks.

    It lasts as long as the default process group, because ranks may destroy their engines at different times.
    """

    _by_ranks: dict[tuple[int, ...], "CommContext"] = {}

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.states: list[ModelState] = []
        self.prefetchers: list[Prefetcher] = []
        self.log = CollectiveLog()
        self.failure_watch = FailureWatch()
        self._world = weakref.ref(dist.group.WORLD)  # A destroyed group has to free its store's port.

    @classmethod
    def of(cls, group: Any) -> "CommContext":
        ranks = tuple(dist.get_process_group_ranks(group))
        if ranks not in cls._by_ranks or not cls._by_ranks[ranks].is_current():
            cls._by_ranks[ranks] = cls(ranks)
        return cls._by_ranks[ranks]

    def is_current(self) -> bool:
        return dist.is_initialized() and self._world() is dist.group.WORLD

    def new_rank_check(self, group: Any) -> RankCheck:
        """`group` is any process group of these ranks."""
        return RankCheck(group, self.log, self.failure_watch)

    def add_engine(self, undo: ExitStack, state: ModelState) -> None:
        self.states.append(state)
        undo.callback(self.states.remove, state)
        self.prefetchers.append(state.prefetcher)
        undo.callback(self.prefetchers.remove, state.prefetcher)

    def check_before_step(self, stepping: ModelState, reducer: Reducer) -> bool:
        """Raises on every rank unless all have done the same, and every engine's weights and gradients were right.

        Returns whether any rank lacks a gradient for one of the trained weights.
        """
        missed = [weight for state in self.states if (weight := state.edits.take_missed_edit()) is not None]
        own_fault = missed[0].index + 1 if missed else 0
        rank_check = stepping.gatherer.rank_check
        persistent = stepping.groups.persistent()
        edited = stepping.edits.edited_persistent(weight for weight in persistent if not weight.gathered_by_user)
        fault, any_lacks_a_gradient, any_edit = rank_check.compare(own_fault, reducer.lacks_a_gradient(), bool(edited))
        if fault:
            reducer.optimizer.zero_grad()
            names = {weight.index: weight.name for state in self.states for weight in state.weights}
            raise Zero3CkptError(
                f"In this step a forward began to change {names.get(fault - 1)}, or another weight of its block, "
                "through `.data`. Backward used the unchanged values, so the step's gradients were "
                "discarded, and no weight has changed. Repeat the step, or resume from a checkpoint: a change that "
                "is there from the start is followed. Or make the change without `.data`, on a copy."
            )
        for state in self.states:
            state.gatherer.wait_for_all()
            state.collectives.self_check.before_step(is_own=state is stepping)
        if any_edit:
            stepping.edits.store_on_all_ranks(persistent, set(edited), rank_check)
        return any_lacks_a_gradient

    def release_updated_weights(self, stepping: ModelState) -> None:
        """Frees every engine's copies of the weights that this one trains.

        A step also ends the cycle of a model without an optimizer, such as a reference, which has no step of its own.
        """
        assert stepping.step is not None
        updated = set(stepping.step.grad_sync.trained)
        for state in self.states:
            if not state.is_busy():
                state.prefetcher.before_update(updated, ends_cycle=state is stepping or state.step is None)


def agree(group: Any, *values: int) -> list[int]:
    """The maximum of each value over the group. Whatever ranks have to agree on outside the core goes through here."""
    return CommContext.of(group).new_rank_check(group).agree(*values)
