"""Remembers earlier forwards and backwards, and predicts the next from them.

A *pass* is one backward, or one engine call with whatever modules the loop calls directly after it.
"""

from zero3_ckpt._core.gathers.plan import Plan, Use

BACKWARD = "backward"
# The calls of one micro-batch may differ, as when adapters are off for the reference. This many are remembered apart.
_MOST_VARIANTS = 8


class History:
    """Keeps the plans of one model's passes for its `Prefetcher`."""

    def __init__(self, bucket_size: int) -> None:
        self._bucket_size = bucket_size
        self._plans: dict[tuple[object, int], Plan] = {}  # By the pass's first module and its place in the batch.
        self._latest: dict[object, Plan] = {}
        self._place = 0
        self._after_backward = False

    def predict(self, kind: object) -> Plan | None:
        """`kind` is BACKWARD, or the module that a forward starts with."""
        if self._after_backward and kind is not BACKWARD:
            self._place = 0
        return self._plans.get((kind, self._place)) or self._latest.get(kind)

    def predict_following_backward(self) -> Plan | None:
        """The backward that came straight after the pass that was just predicted, if one did."""
        return self._plans.get((BACKWARD, min(self._place + 1, _MOST_VARIANTS)))

    def record(self, kind: object, uses: list[Use]) -> None:
        known = (self._plans.get((kind, self._place)), self._latest.get(kind))
        plan = next((plan for plan in known if plan is not None and plan.uses == uses), None)
        self._plans[kind, self._place] = self._latest[kind] = plan or Plan(uses, self._bucket_size)
        self._place = min(self._place + 1, _MOST_VARIANTS)
        self._after_backward = kind is BACKWARD
