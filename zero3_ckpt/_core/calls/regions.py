"""Records which calls each non-reentrant checkpoint will recompute.

[Note: non-reentrant checkpoints]
torch recomputes a region when backward first needs one of its saved tensors, and stops at the last of them.
Both points depend on the graph, so they may differ between ranks. Gathers therefore follow the original forward:
the region gathers for all of its calls when the first of them opens or is recomputed, whichever comes first.
It holds the weights until backward leaves it. That costs little memory, because the recomputed nodes save those
weights anyway, and it saves a second gather. It also keeps a frozen weight whole while torch checks its shape.
A region of several blocks lets go of each weight as soon as the weight's earliest call has closed, as stock does.
"""

from collections import deque
from collections.abc import Sequence

from zero3_ckpt._compat.checkpoints import Checkpoints
from zero3_ckpt._compat.torch_internals import graph_task_id
from zero3_ckpt._core.calls.records import Call, Region
from zero3_ckpt._core.param import ShardedParam

_MOST_REGIONS = 8192  # This bounds the record of an engine that never takes a step.
_REGION_KEY = "zero3_ckpt regions"


class Regions:
    """Owns the records of one model's checkpoints. Forward adds its calls to them, and backward looks them up."""

    def __init__(self) -> None:
        self._checkpoints = Checkpoints()
        self._recent: deque[tuple[Region, int]] = deque(maxlen=_MOST_REGIONS)  # With the graph task that made each.

    def is_recomputing(self) -> bool:
        return self._checkpoints.is_recomputing()

    def is_reentrant(self) -> bool:
        return self._checkpoints.is_reentrant()

    def is_inside(self) -> bool:
        return self._checkpoints.forward_frame() is not None

    def is_inside_any_kind(self) -> bool:
        return self._checkpoints.is_inside_any_kind()

    def note(self, call: Call) -> None:
        """Adds a call that is returning to the region around it, if there is one."""
        frame = self._checkpoints.forward_frame()
        if frame is None:
            return
        # The record is kept among the locals of the checkpoint's frame, so that it ends with the checkpoint.
        by_engine = frame.f_locals.setdefault(_REGION_KEY, {})
        if self not in by_engine:
            by_engine[self] = Region(call.start, call.caller)
            self._recent.append((by_engine[self], graph_task_id()))
        region = call.region = by_engine[self]
        region.add(call.weights, call.start)
        if _encloses(call, region.caller):
            region.start = call.start
            region.caller = call.caller

    def recomputed_for(self, position: int, weights: Sequence[ShardedParam]) -> Region | None:
        """The region that the node at `position` belongs to, provided that it has these weights."""
        task = graph_task_id()
        for region, made_in in reversed(self._recent):
            # A backward runs no node that was made after it began, and another thread may have numbered such nodes.
            if region.start <= position and made_in < task:
                return region if all([weight in region.weights for weight in weights]) else None
        return None

    def forget(self) -> None:
        self._recent.clear()


def _encloses(outer: Call, inner: Call | None) -> bool:
    while inner is not None and inner is not outer:
        inner = inner.caller
    return inner is outer
