"""Decides when each gradient is reduced.

[Note: when gradients are reduced]
The moment at which autograd delivers a gradient depends on the graph, so that moment decides nothing here.
When a call closes, the reductions of its trained weights become *pending*, with zeros for any weight that got no
gradient on this rank. Pending reductions are carried out together when the next call opens, once they fill a bucket.
So every rank makes the same reductions, and a weight that several calls share is reduced up to once for each,
and never waits at full size for the last.

A pending reduction is held back in three cases: a call that is open may add to it, the weight is being called again and
again, or all of the model's gradients fit DeepSpeed's bucket. What is left is reduced when backward ends.
"""

import math
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Generic

from zero3_ckpt._core.sized import Weight, size_of
from zero3_ckpt._core.sizes import Sizes

# From this many calls in close succession, a weight is taken for part of a recurrence, and waits for its next call.
_CALLS_IN_A_RECURRENCE = 3


class PendingReductions(Generic[Weight]):
    """Keeps count of what waits in one backward. It touches no tensor: `GradSync` reduces the lists that it returns."""

    def __init__(self, trained: Sequence[Weight], sizes: Sizes) -> None:
        # Gradients that all fit DeepSpeed's bucket wait there on stock. Waiting here too, they round as on stock.
        self._bucket_size = math.inf if size_of(trained) <= sizes.unsplit_gradients else sizes.reduce_bucket
        self._recurrence = sizes.recurrence
        self.reset()

    def reset(self) -> None:
        self._pending: set[Weight] = set()
        self._ready: set[Weight] = set()  # Those that are pending, and that no call is about to add to.
        self._ready_size = 0
        self._at_the_end: set[Weight] = set()
        self._open_calls: dict[Weight, int] = {}
        self._clock = 0  # The elements that have become pending in this backward.
        # For each weight, the clock when it last became pending, and its calls in close succession up to then.
        self._last_closed: dict[Weight, tuple[int, int]] = {}
        self._recurring: deque[tuple[int, Weight]] = deque()

    def call_opening(self, weights: Sequence[Weight], may_reduce: bool = True) -> list[Weight]:
        """Returns what is to be reduced now. That leaves out what this call or one around it is about to add to."""
        for weight in weights:
            self._open_calls[weight] = self._open_calls.get(weight, 0) + 1
            if weight in self._ready:
                self._ready.remove(weight)
                self._ready_size -= weight.size
        while self._recurring and self._clock - self._recurring[0][0] > self._recurrence:
            clock, weight = self._recurring.popleft()
            if self._last_closed[weight][0] == clock:
                self._make_ready(weight)  # It has not been called since, so its recurrence has ended.
        if may_reduce and self._ready_size >= self._bucket_size:
            return self._take(self._ready)
        return []

    def call_closed(self, weights: Sequence[Weight], trained: Sequence[Weight]) -> None:
        """`trained` has those of the call's weights whose reductions become pending."""
        start = self._clock
        self._clock += size_of(trained)
        self._pending.update(trained)
        for weight in trained:
            last, calls = self._last_closed.get(weight, (start, 0))
            self._last_closed[weight] = (self._clock, calls + 1 if start - last <= self._recurrence else 1)
        for weight in weights:
            if weight in self._open_calls:
                self._open_calls[weight] -= 1
            if weight in self._pending:
                last, calls = self._last_closed.get(weight, (start, 0))
                if calls >= _CALLS_IN_A_RECURRENCE:
                    self._recurring.append((last, weight))
                else:
                    self._make_ready(weight)

    def gradient_arrived(self, weight: Weight) -> None:
        """Covers a gradient that no call will make pending, such as that of a weight used outside its module."""
        self._pending.add(weight)
        self._make_ready(weight)

    def leave_for_the_end(self, weights: Iterable[Weight]) -> None:
        self._at_the_end.update(weights)

    def backward_ended(self) -> list[Weight]:
        """Returns all that is left to be reduced."""
        self._pending |= self._at_the_end
        rest = self._take(self._pending)
        self.reset()
        return rest

    def _make_ready(self, weight: Weight) -> None:
        if not self._open_calls.get(weight) and weight in self._pending and weight not in self._ready:
            self._ready.add(weight)
            self._ready_size += weight.size

    def _take(self, weights: Iterable[Weight]) -> list[Weight]:
        # DeepSpeed's tiled layers mark their weights as not ready until the last tile.
        taken = [weight for weight in weights if getattr(weight.parameter, "ds_grad_is_ready", True)]
        self._ready = set()
        self._ready_size = 0
        self._pending.difference_update(taken)
        self._at_the_end.difference_update(taken)
        return sorted(taken, key=operator.attrgetter("index"))  # Every rank has to use the same order.
