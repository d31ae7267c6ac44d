"""Decides what to gather with and ahead of each call, and what to keep after it.

[Note: the schedule]
The schedule records the weights that calls acquire, and expects the same order next time. On entering a group of
that record, which is about one block, it starts the all-gather for the next group. A wrong prediction costs only
traffic: a weight that is missing is gathered on demand, and one that was passed over is released. All ranks
mispredict alike, so no collective is needed to recover.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from zero3_ckpt._schedule.history import BACKWARD, History
from zero3_ckpt._schedule.plan import RETURN, Group, Plan, Use
from zero3_ckpt._weights import Weight

_MOST_USES_IN_A_STRETCH = 2**16  # This bounds the record of a loop that never calls the engine again.


@dataclass(frozen=True)
class Limits:
    """DeepSpeed's settings, in elements."""

    prefetch: int
    live: int
    reuse_distance: int


class Store(Protocol):
    """Gathers and frees weights. Only `gather` starts a collective."""

    def missing(self, weights: Iterable[Weight]) -> list[Weight]: ...
    def gather(self, weights: list[Weight]) -> None: ...
    def wait(self, weights: Sequence[Weight]) -> None: ...
    def wait_for_all(self) -> None: ...
    def free(self, weights: list[Weight]) -> None: ...
    def read_ahead(self, weights: list[Weight]) -> list[Weight]:
        """Starts to read shards that are on NVMe, and returns the weights whose shards are or will be in memory."""


class Schedule:
    def __init__(self, store: Store, limits: Limits, block_size: int) -> None:
        self._store, self._limits = store, limits
        self.use = store.wait
        self._history = History(min(block_size, limits.live // 2))
        self._live: dict[Weight, None] = {}  # What was gathered through here, and not freed since.
        self._starting: object = None  # The outermost module or BACKWARD, until it acquires its first sharded weight.
        self._kind: object = None
        self._uses: list[Use] = []
        self._plan: Plan | None = None
        self._cursor = 0  # The position in the plan of the use that is expected next.
        self._group: Group | None = None
        self._prefetched: Group | None = None
        self._has_strayed = False

    def begin(self, kind: object) -> None:
        """Control leaves the user's code. A call that gathers nothing leaves no trace, so one rank may make it."""
        self._starting = kind

    def pause(self) -> None:
        """Control returns to the user's code, which must find no weight in flight."""
        if self._starting is None and self._uses:
            if self._kind is BACKWARD:
                self.finish()
            elif not self._follow(RETURN):
                self._free_unwanted(self._live)
        self._starting = None
        self._store.wait_for_all()

    def acquire(self, holder: object, weights: Sequence[Weight]) -> None:
        use = tuple([weight for weight in weights if not (weight.gathered_by_user or weight.persistent)])
        for weight in weights:
            if not weight.persistent:
                weight.holders.add(holder)
        if not use:
            self._store.wait(weights)
            return
        is_new_stretch = self._starting is not None and self._start_stretch()
        if not self._follow(use) or is_new_stretch:
            self._free_unwanted(self._live)
        if needed := self._store.missing(use):
            self._gather([*needed, *self._rest_of_group(needed)])
        self._store.wait(weights)
        self._prefetch()

    def release(self, holder: object, weights: Collection[Weight]) -> None:
        for weight in weights:
            weight.holders.discard(holder)
        self._free_unwanted(weights)

    def finish(self) -> None:
        """Ends the stretch, and frees what was kept or gathered ahead for it."""
        if self._uses:
            self._history.record(self._kind, self._uses)
        self.discard()

    def discard(self) -> None:
        """Like `finish`, but learns nothing from the stretch."""
        self._kind = self._plan = self._group = self._starting = None
        self._uses = []
        self._free_unwanted(self._live)
        self._store.wait_for_all()

    def _start_stretch(self) -> bool:
        """Returns False for a module that the loop calls directly after an engine call, which extends that stretch."""
        kind, self._starting = self._starting, None
        if 0 < len(self._uses) < _MOST_USES_IN_A_STRETCH and kind not in (self._kind, BACKWARD):
            return False
        if self._uses:
            self._history.record(self._kind, self._uses)
        self._kind, self._uses, self._plan = kind, [], self._history.predict(kind)
        self._cursor, self._group, self._prefetched, self._has_strayed = 0, None, None, False
        return True

    def _follow(self, use: Use) -> bool:
        """Records a use and moves through the plan. Returns whether it was the expected one."""
        self._uses.append(use)
        plan, position = self._plan, self._cursor
        if plan is None:
            return True
        is_expected = position < len(plan.uses) and plan.uses[position] == use
        if not is_expected:
            self._has_strayed = True
            if (found := plan.find(use, position)) is None:
                return False
            position, self._prefetched = found, None
        self._cursor, self._group = position + 1, plan.groups[position]
        return is_expected

    def _rest_of_group(self, needed: list[Weight]) -> list[Weight]:
        if self._group is None or not self._limits.prefetch:
            return []
        rest = [w for w in self._store.missing(self._group.weights) if w not in needed and self._is_wanted(w)]
        return self._store.read_ahead(rest) if rest and self._fits([*needed, *rest]) else []

    def _prefetch(self) -> None:
        following = self._group.following if self._group is not None and self._limits.prefetch else None
        if following is None or following is self._prefetched:
            return
        ahead = self._store.missing(following.weights)
        if not ahead or self._fits(ahead):  # Otherwise it is tried again at the next call, after some releases.
            self._prefetched = following
            if ahead := self._store.read_ahead(ahead):
                self._gather(ahead)

    def _fits(self, weights: list[Weight]) -> bool:
        for weight in self._store.missing(self._live):
            del self._live[weight]  # The user's code or the optimizer has partitioned it.
        return sum([weight.size for weight in (*self._live, *weights)]) <= self._limits.live

    def _gather(self, weights: list[Weight]) -> None:
        self._live.update(dict.fromkeys(weights))
        self._store.gather(weights)

    def _free_unwanted(self, weights: Iterable[Weight]) -> None:
        idle = [w for w in weights if not (w.holders or w.gathered_by_user or w.persistent or self._is_wanted(w))]
        for weight in idle:
            self._live.pop(weight, None)
        if idle:
            self._store.free(idle)

    def _is_wanted(self, weight: Weight) -> bool:
        """Whether its next use is within the look-ahead, or within the reuse distance."""
        plan, group, steady = self._plan, self._group, self._history.steady
        if plan is None or group is None:
            return False
        position = plan.next_use(weight, self._cursor)
        if position is not None and self._limits.prefetch:
            last = group.following or group
            if position < (last if group.size + last.size <= self._limits.live else group).end:
                return True
        # Stock keeps weights for reuse only while one engine call and its backward repeat, and so does this.
        if steady is None or plan not in steady or self._has_strayed:
            return False
        forward, backward = steady
        if position is not None:
            offset = plan.offsets[position]
        elif plan is forward and (position := backward.next_use(weight, 0)) is not None:
            offset = forward.offsets[-1] + backward.offsets[position]
        else:
            return False
        return offset - plan.offsets[self._cursor] < self._limits.reuse_distance
