"""Decides what to gather with and ahead of each call, and what to keep after it.

[Note: the schedule]
The schedule records the weights that calls acquire, and expects the same order next time. On entering a group of
that record, which is about one block, it starts the all-gather for the next group. A wrong prediction costs only
traffic: a weight that is missing is gathered on demand, and one that was passed over is released. All ranks
mispredict alike, so no collective is needed to recover.

Three rules say what stays gathered:
1. A model that fits both limits stays until its last use before the optimizer's step.
2. While calls without gradients repeat, as much stays as the limits allow.
3. Otherwise the group in use stays, and as much of the next as fits. A forward's last group is its backward's first.
Whatever stays is hidden while the user's code runs. See [Note: the cache].
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from zero3_ckpt._comm.gatherer import Gatherer
from zero3_ckpt._schedule.history import BACKWARD, History
from zero3_ckpt._schedule.plan import RETURN, Group, Plan, Use
from zero3_ckpt._weights import AVAILABLE, NOT_AVAILABLE, Weight, missing, size_of

_MOST_USES_IN_A_STRETCH = 2**16  # This bounds the record of a loop that never calls the engine again.
# Two calls in a row are a reference and a policy, or two towers. From this many on, it may be generation.
_CALLS_IN_A_GENERATION = 3


@dataclass(frozen=True)
class Limits:
    """DeepSpeed's settings, in elements."""

    prefetch: int
    live: int
    reuse_distance: int


class Schedule:
    def __init__(self, gatherer: Gatherer, limits: Limits, block_size: int, sharded: Iterable[Weight]) -> None:
        self._gatherer, self._limits = gatherer, limits
        self._block_size = block_size
        self._sharded = set(sharded)
        self.peers: list[Schedule] = []  # The schedules of all engines on these ranks.
        self._most_kept = min(limits.live, limits.reuse_distance)
        self.keeps_all = size_of(self._sharded) <= self._most_kept
        self._expects_step = False  # The model was freed after backward, and the step has not come yet.
        self._is_used_after_backward = False  # The loop has once needed it again before the step.
        self._kept: Collection[Weight] = ()  # What the second rule keeps.
        self._calls_in_a_row = 0
        self._history = History(min(block_size, limits.live // 2))
        self._live: dict[Weight, None] = {}  # What was gathered through here, and not freed since.
        self._live_size = 0
        self._starting: object = None  # The outermost module or BACKWARD, until it acquires its first sharded weight.
        self._kinds: dict[object, None] = {}  # The outermost modules of this stretch.
        self._uses: list[Use] = []
        self._plan: Plan | None = None
        self._cursor = 0  # The position in the plan of the use that is expected next.
        self._group: Group | None = None
        self._prefetched: Group | None = None
        self._first_in_backward: Group | None = None

    def begin(self, kind: object) -> None:
        """Control leaves the user's code. A call that gathers nothing leaves no trace, so one rank may make it."""
        self._starting = kind

    def pause(self) -> None:
        """Control returns to the user's code, which must find no weight in flight, and none that is kept."""
        if self._starting is None and self._uses:
            if BACKWARD in self._kinds:
                self.finish()
            elif not self._follow(RETURN):
                self._free_unwanted(self._live)
        self._starting = None
        self._gatherer.wait_for_all()
        if kept := [w for w in _idle(self._live) if w.parameter.ds_status is AVAILABLE]:
            self._gatherer.hide([weight for weight in kept if not weight.parameter.is_external_param])

    def pause_after_failure(self) -> None:
        """Frees everything, unless the forward had got all of its weights. Other ranks may then have finished it."""
        if self._plan is None:
            has_all_weights = self._sharded <= self._live.keys()
        else:
            has_all_weights = self._plan.uses[self._cursor : self._cursor + 1] in ([], [RETURN])
        self.pause()
        if not has_all_weights:
            self.release_all()

    def acquire(self, holder: object, weights: Sequence[Weight]) -> None:
        sharded = [weight for weight in weights if not weight.parameter.ds_persist]
        holders = {holder}
        for weight in sharded:
            weight.holders |= holders
        if use := tuple([weight for weight in sharded if not weight.gathered_by_user]):
            if self._starting is not None:
                self._reveal_kept()
            is_new_stretch = self._starting is not None and self._start_stretch()
            group = self._group
            if not self._follow(use) or is_new_stretch:
                self._free_unwanted(self._live)
            elif group is not None and group is not self._group:
                self._free_unwanted(group.weights)
            if needed := missing(use):
                if self._kept and not self._fits(needed):
                    self._stop_keeping()
                self._gather([*needed, *self._rest_of_group(use, needed)])
            self._prefetch()  # This comes before the wait, so that the network is never idle.
        self._gatherer.wait(weights)
        self._gatherer.observer.acquired(use)

    def release(self, holder: object, weights: Collection[Weight]) -> None:
        holders = {holder}
        for weight in weights:
            weight.holders -= holders
        self._free_unwanted(weights)
        self._gatherer.observer.released(weights)

    def finish(self) -> None:
        """Ends the stretch, and frees what was kept or gathered ahead for it."""
        self._record()
        self._plan = self._group = self._starting = None
        self._kinds, self._uses = {}, []
        self._stop_keeping()
        self._gatherer.wait_for_all()

    def expect_step(self) -> None:
        """Frees a model that fits the limits after a step's last backward, unless this loop has used it after one."""
        if self.keeps_all and not self._is_used_after_backward:
            self.release_all()
            self._expects_step = True

    def release_all(self) -> None:
        """Also frees a model that fits the limits. This precedes anything that changes the shards."""
        keeps_all, self.keeps_all, self._expects_step = self.keeps_all, False, False
        try:
            self.finish()
        finally:
            self.keeps_all = keeps_all

    def discard(self) -> None:
        """Follows an exception. It frees everything, and learns nothing from the stretch."""
        self._uses = []
        self.release_all()

    def _reveal_kept(self) -> None:
        """This includes what another engine has kept of the weights that the two share."""
        candidates = dict(self._live)
        for peer in self.peers:
            if peer is not self:
                candidates.update({weight: None for weight in peer._live if weight in self._sharded})
        if hidden := [weight for weight in candidates if weight.cached is not None]:
            self._count_as_live(hidden)
            revealed = self._gatherer.reveal(hidden)
            if self.keeps_all or self._starting is not BACKWARD:
                self._gatherer.drop_if_stale(revealed, self._block_size)

    def _record(self) -> None:
        if self._uses:
            self._history.record(next(iter(self._kinds)), self._uses)

    def _start_stretch(self) -> bool:
        """Returns False for a module that the loop calls directly after an engine call, which extends that stretch."""
        kind, self._starting = self._starting, None
        self._is_used_after_backward |= self._expects_step
        if 0 < len(self._uses) < _MOST_USES_IN_A_STRETCH and kind is not BACKWARD and kind not in self._kinds:
            self._kinds[kind] = None
            return False
        self._record()
        self._kinds, self._uses, self._plan = {kind: None}, [], self._history.predict(kind)
        self._cursor, self._group, self._prefetched = 0, None, None
        backward = None if kind is BACKWARD else self._history.predict_following_backward()
        self._first_in_backward = (
            backward.groups[0] if backward and backward.groups[0].size <= self._most_kept else None
        )
        for weight in missing(self._live):
            self._forget(weight)  # The user's code or an optimizer has partitioned it.
        for peer in self.peers:
            if peer is not self and peer._calls_in_a_row:
                peer._stop_keeping()
        self._calls_in_a_row = 0 if kind is BACKWARD else self._calls_in_a_row + 1
        self._kept = self._choose_kept()
        return True

    def is_generating(self) -> bool:
        return self._calls_in_a_row >= _CALLS_IN_A_GENERATION

    def _choose_kept(self) -> Collection[Weight]:
        if self.keeps_all or self._plan is None or not self.is_generating():
            return ()
        kept = self._plan.worth_keeping(self._most_kept, self._limits.live) if self._most_kept else ()
        # Ranks may differ in their grad mode, and have to keep the same weights. So this is the one thing they ask.
        return kept if kept and not self._gatherer.digest.highest(torch.is_grad_enabled() + 0)[0] else ()

    def _stop_keeping(self) -> None:
        self._kept, self._calls_in_a_row = (), 0
        self._free_unwanted(self._live)

    def _follow(self, use: Use) -> bool:
        """Records a use and moves through the plan. Returns whether it was the expected one."""
        self._uses.append(use)
        plan, position = self._plan, self._cursor
        if plan is None:
            return True
        is_expected = position < len(plan.uses) and plan.uses[position] == use
        if not is_expected:
            if (found := plan.find(use, position)) is None:
                return False
            position, self._prefetched = found, None
        self._cursor, self._group = position + 1, plan.groups[position]
        return is_expected

    def _rest_of_group(self, use: Use, needed: list[Weight]) -> list[Weight]:
        if self._group is None or not self._limits.prefetch:
            return []
        later, in_use = self._group.weights, set(use)
        rest = [weight for weight in missing(later) if weight not in in_use and later[weight] >= self._cursor]
        return self._gatherer.read_ahead(rest) if rest and self._fits([*needed, *rest]) else []

    def _prefetch(self) -> None:
        group = self._group if self._limits.prefetch else None
        if group is None or (following := group.following) is None or following is self._prefetched:
            return
        ahead = missing(following.weights)
        if group.size + following.size > self._limits.live:
            ahead = self._part_that_fits(ahead)
        if not ahead or self._fits(ahead):  # Otherwise it is tried again at the next call, after some releases.
            self._prefetched = following
            if ahead := self._gatherer.read_ahead(ahead):
                self._gather(ahead)

    def _part_that_fits(self, weights: list[Weight]) -> list[Weight]:
        part, room = [], self._limits.live - self._live_size
        for weight in weights:
            if weight.size <= room:
                part.append(weight)
                room -= weight.size
        return part

    def _fits(self, weights: list[Weight]) -> bool:
        return (
            self._live_size + size_of([weight for weight in weights if weight not in self._live]) <= self._limits.live
        )

    def _gather(self, weights: list[Weight]) -> None:
        self._count_as_live(weights)
        self._gatherer.start(weights)

    def _count_as_live(self, weights: list[Weight]) -> None:
        self._live_size += size_of([weight for weight in weights if weight not in self._live])
        self._live.update(dict.fromkeys(weights))

    def _forget(self, weight: Weight) -> None:
        del self._live[weight]
        self._live_size -= weight.size

    def _free_unwanted(self, weights: Iterable[Weight]) -> None:
        if self.keeps_all:
            return
        later: dict[Weight, int] = {}
        following: Collection[Weight] = ()
        if (group := self._group) is not None and self._limits.prefetch:
            later = group.weights
            if group.following is not None and group.size + group.following.size <= self._limits.live:
                following = group.following.weights
            elif group.following is None and self._first_in_backward is not None:
                following = self._first_in_backward.weights
        idle = [
            weight
            for weight in _idle(weights)
            if not (weight in self._kept or weight in following or weight in later and later[weight] >= self._cursor)
        ]
        for weight in idle:
            if weight in self._live:
                self._forget(weight)
        if idle := [w for w in idle if w.parameter.ds_status is not NOT_AVAILABLE or w.cached is not None]:
            self._gatherer.free(idle)


def _idle(weights: Iterable[Weight]) -> list[Weight]:
    """Those that neither a call, nor the user, nor their persistence holds."""
    return [w for w in weights if not (w.holders or w.gathered_by_user or w.parameter.ds_persist)]
