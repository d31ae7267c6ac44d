"""Decides when each gradient is reduced.

[Note: when gradients are reduced]
The moment at which autograd delivers a gradient depends on the graph, so that moment decides nothing here.
When a call closes, its trained weights become *due*, with zeros for any that got no gradient on this rank. Due
weights are reduced together when the next call opens, once there are enough of them. So every rank makes the same
reductions, and a weight that several calls share never waits at full size for the last of them.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from zero3_ckpt._comm.shards import index_of
from zero3_ckpt._weights import Weight, size_of

# From this many close calls on, a weight is taken for part of a recurrence, and waits for its next call.
_CALLS_IN_A_RECURRENCE = 3


class Reductions:
    def __init__(self, reduce: Callable[[list[Weight]], None], trained: list[Weight], block: int, bucket: int) -> None:
        self._reduce = reduce
        # Gradients that all fit the bucket wait there, as on stock. They then round as on stock too.
        self._enough = math.inf if size_of(trained) <= bucket else max(1, min(bucket, block // 2))
        self._recurrence_span = 2 * block
        self.discard()

    def discard(self) -> None:
        self._due: dict[Weight, None] = {}
        self._ready: dict[Weight, None] = {}  # Those that are due, and that no call is about to add to.
        self._ready_size = 0
        self._due_at_the_end: dict[Weight, None] = {}
        self._open_calls: dict[Weight, int] = {}
        self._clock = 0  # The elements that have become due in this backward.
        self._last_due: dict[Weight, tuple[int, int]] = {}  # The clock then, and the number of close calls up to then.
        self._recurring: deque[tuple[int, Weight]] = deque()

    def opening(self, weights: Sequence[Weight], may_reduce: bool = True) -> None:
        """Reduces what is due, except where this call or one around it is about to add more."""
        open_calls, ready = self._open_calls, self._ready
        for weight in weights:
            open_calls[weight] = open_calls[weight] + 1 if weight in open_calls else 1
            if weight in ready:
                del ready[weight]
                self._ready_size -= weight.size
        while self._recurring and self._clock - self._recurring[0][0] > self._recurrence_span:
            clock, weight = self._recurring.popleft()
            if self._last_due[weight][0] == clock:
                self._make_ready([weight])
        if may_reduce and self._ready_size >= self._enough:
            self._send(ready)

    def closed(self, weights: Sequence[Weight], due: Sequence[Weight]) -> None:
        open_calls, last_due = self._open_calls, self._last_due
        for weight in weights:
            if weight in open_calls:
                open_calls[weight] -= 1
        start = self._clock
        self._clock += size_of(due)
        for weight in due:
            is_close = weight in last_due and start - last_due[weight][0] <= self._recurrence_span
            last_due[weight] = (self._clock, last_due[weight][1] + 1 if is_close else 1)
            self._due[weight] = None
        recurring = {w: None for w in weights if w in last_due and last_due[w][1] >= _CALLS_IN_A_RECURRENCE}
        self._recurring += [(last_due[weight][0], weight) for weight in recurring]
        self._make_ready([weight for weight in weights if weight not in recurring])

    def arrived(self, weight: Weight) -> None:
        """Covers a gradient that no call will make due, such as that of a weight used outside its module."""
        self._due[weight] = None
        if not self._open_calls.get(weight):
            self._make_ready([weight])

    def due_at_the_end(self, weights: Iterable[Weight]) -> None:
        self._due_at_the_end.update(dict.fromkeys(weights))

    def finish(self, also: Iterable[Weight] = ()) -> None:
        self._due.update(dict.fromkeys([*self._due_at_the_end, *also]))
        try:
            self._send(self._due)
        finally:
            self.discard()

    def _make_ready(self, weights: list[Weight]) -> None:
        open_calls, ready = self._open_calls, self._ready
        for weight in weights:
            if weight in self._due and weight not in ready and not (weight in open_calls and open_calls[weight]):
                ready[weight] = None
                self._ready_size += weight.size

    def _send(self, weights: Iterable[Weight]) -> None:
        # A tiled layer marks its weights as not ready until its last tile.
        sent = [w for w in weights if "ds_grad_is_ready" not in w.parameter.__dict__ or w.parameter.ds_grad_is_ready]
        self._ready, self._ready_size = {}, 0
        for weight in sent:
            del self._due[weight]
            if weight in self._due_at_the_end:
                del self._due_at_the_end[weight]
        if sent:
            self._reduce(sorted(sent, key=index_of))
