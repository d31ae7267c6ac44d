"""Remembers the passes of the last optimizer step and of this one, and predicts the next from them."""

import functools
from collections import deque
from dataclasses import dataclass, replace
from typing import Generic

from zero3_ckpt._core.gathers.plan import Plan
from zero3_ckpt._core.gathers.record import BACKWARD, Pass, Use
from zero3_ckpt._core.sized import Weight
from zero3_ckpt._core.sizes import Sizes

_MOST_PASSES = 256  # This bounds the record of a loop that never takes a step.
# Generation repeats a pass a different number of times in each step. Only this many in a row are recorded.
_MOST_REPEATS = 8
_MOST_DISTINCT_PASSES = 32
_MOST_PLANS = 8


@dataclass(frozen=True, slots=True)
class Prediction(Generic[Weight]):
    """What is expected of the pass that begins."""

    expected: Pass[Weight]
    plan: Plan[Weight]
    first_slot: int


class History(Generic[Weight]):
    """Owns the records and plans of one model. Its `Prefetcher` reports each pass and each step."""

    def __init__(self, sizes: Sizes) -> None:
        # Most steps are like the last, so equal passes share one record, and equal cycles one plan.
        self._pass_of = functools.lru_cache(_MOST_DISTINCT_PASSES)(
            functools.partial(Pass, bucket_size=sizes.gather_bucket)
        )
        self._plan_of = functools.lru_cache(_MOST_PLANS)(Plan)
        self._sizes = sizes
        self.last_step: tuple[Pass[Weight], ...] = ()
        self._next = 0  # The index in `last_step` of the pass that is expected next.
        self._this_step: deque[Pass[Weight]] = deque(maxlen=_MOST_PASSES)
        self._repeats = 0
        self._latest: dict[object, Pass[Weight]] = {}  # By kind, from any step.

    def set_max_kept(self, max_kept: int) -> None:
        """Plans from now on spend this much."""
        if max_kept != self._sizes.max_kept:
            self._sizes = replace(self._sizes, max_kept=max_kept)

    def predict(self, kind: object) -> Prediction[Weight] | None:
        """A pass of this kind begins. Returns None if there has been none before."""
        kinds = [one_pass.kind for one_pass in self.last_step]
        if kinds[self._next : self._next + 1] == [kind]:
            return self._follow_last_step(self._next)
        earlier = [index for index, one_pass in enumerate(self._this_step) if one_pass.kind is kind]
        if earlier:
            # The loop has come round without a step, as in generation or evaluation. It will probably do so again.
            return self._from_start(tuple(self._this_step)[earlier[-1] :], ends_in_step=False)
        if kind in kinds[self._next :]:
            return self._follow_last_step(kinds.index(kind, self._next))
        if kind in self._latest:
            return self._from_start((self._latest[kind],), ends_in_step=True)
        return None

    def used_by_backward(self) -> set[Weight]:
        return self._latest[BACKWARD].weights if BACKWARD in self._latest else set()

    def record(self, kind: object, uses: list[Use[Weight]]) -> None:
        one_pass = self._latest[kind] = self._pass_of(kind, tuple(uses))
        is_repeat = bool(self._this_step) and self._this_step[-1] is one_pass
        self._repeats = self._repeats + 1 if is_repeat else 1
        if self._repeats <= _MOST_REPEATS:
            self._this_step.append(one_pass)

    def step_ended(self) -> None:
        if self._this_step:
            self.last_step = tuple(self._this_step)
        self._this_step.clear()
        self._next = 0

    def _follow_last_step(self, index: int) -> Prediction[Weight]:
        self._next = index + 1
        plan = self._plan_of(self.last_step, ends_in_step=True, sizes=self._sizes)
        return Prediction(self.last_step[index], plan, plan.first_slots[index])

    def _from_start(self, cycle: tuple[Pass[Weight], ...], ends_in_step: bool) -> Prediction[Weight]:
        return Prediction(cycle[0], self._plan_of(cycle, ends_in_step=ends_in_step, sizes=self._sizes), 0)
