"""Remembers earlier forwards and backwards, and predicts the next from them.

A *stretch* is one backward, or one engine call with whatever modules the loop calls directly after it.
A *cycle* is the stretches up to and including a backward: one micro-batch.
"""

from zero3_ckpt._schedule.plan import Plan, Use

BACKWARD = "backward"
# The calls of one cycle may differ, as when adapters are off for the reference. This many are remembered apart.
_MOST_VARIANTS = 8


class History:
    def __init__(self, most_in_group: int) -> None:
        self._most_in_group = most_in_group
        self._plans: dict[tuple[object, int], Plan] = {}  # By the stretch's first module and its place in the cycle.
        self._latest: dict[object, Plan] = {}
        self._cycle: list[Plan] = []
        self._last_cycle: list[Plan] = []
        self._place = 0
        self._after_backward = False
        # The forward and the backward of a cycle that has one engine call and has run twice in a row.
        self.steady: tuple[Plan, Plan] | None = None

    def predict(self, kind: object) -> Plan | None:
        """`kind` is BACKWARD, or the module that a forward starts with."""
        if self._after_backward and kind is not BACKWARD:
            self._place = 0
        return self._plans.get((kind, self._place)) or self._latest.get(kind)

    def record(self, kind: object, uses: list[Use]) -> None:
        known = (self._plans.get((kind, self._place)), self._latest.get(kind))
        plan = next((plan for plan in known if plan is not None and plan.uses == uses), None)
        plan = self._plans[kind, self._place] = self._latest[kind] = plan or Plan(uses, self._most_in_group)
        self._place = min(self._place + 1, _MOST_VARIANTS)
        self._after_backward = kind is BACKWARD
        self._cycle = [*self._cycle[-2:], plan]  # Three are enough to show that a cycle is not a pair.
        if kind is BACKWARD:
            is_steady = len(self._cycle) == 2 and self._cycle == self._last_cycle
            self.steady = (self._cycle[0], plan) if is_steady else None
            self._last_cycle, self._cycle = self._cycle, []
