"""Decides when each gradient goes into DeepSpeed's reduce bucket.

[Note: when gradients are reduced]
The moment at which autograd delivers a gradient depends on the graph, so that moment decides nothing here.
When a call closes, its trained weights become *due*, with zeros for any that got no gradient on this rank. Due
weights enter the bucket when the next call opens, in the order of their indices. So every rank fills and flushes
the bucket alike, and a weight that several calls share never waits at full size for the last of them.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from zero3_ckpt._weights import Weight

# From this many close calls on, a weight is taken for part of a recurrence, and waits for its next call.
_CALLS_IN_A_RECURRENCE = 3


class Reductions:
    def __init__(self, reduce: Callable[[list[Weight]], None], block_size: int) -> None:
        self._reduce = reduce
        self._recurrence_span = 2 * block_size
        self._due: set[Weight] = set()
        self._open_calls: Counter[Weight] = Counter()
        self._clock = 0  # The elements that have become due in this backward.
        self._last_due: dict[Weight, tuple[int, int]] = {}  # The clock then, and the number of close calls up to then.

    def opening(self, weights: Sequence[Weight]) -> None:
        """Reduces what is due, except where this call or one around it is about to add more."""
        for weight in weights:
            self._open_calls[weight] += 1
        if ready := [weight for weight in self._due if not (self._open_calls[weight] or self._recurs(weight))]:
            self._due.difference_update(ready)
            self._reduce(sorted(ready, key=_index))

    def closed(self, weights: Sequence[Weight], due: Sequence[Weight]) -> None:
        for weight in weights:
            self._open_calls[weight] -= 1
        start = self._clock
        self._clock += sum([weight.size for weight in due])
        for weight in due:
            last, calls = self._last_due.get(weight, (start, 0))
            self._last_due[weight] = (self._clock, calls + 1 if start - last <= self._recurrence_span else 1)
        self._due.update(due)

    def arrived(self, weight: Weight) -> None:
        """Covers a gradient that no call will make due, such as that of a weight used outside its module."""
        self._due.add(weight)

    def finish(self) -> None:
        due = sorted(self._due, key=_index)
        self.discard()
        self._reduce(due)

    def discard(self) -> None:
        self._due.clear()
        self._open_calls.clear()
        self._last_due.clear()
        self._clock = 0

    def _recurs(self, weight: Weight) -> bool:
        last, calls = self._last_due.get(weight, (0, 0))
        return calls >= _CALLS_IN_A_RECURRENCE and self._clock - last <= self._recurrence_span


def _index(weight: Weight) -> int:
    return weight.index
