"""What forward records for backward, and what the lifetime needs from the rest of the patch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from zero3_ckpt._torch import Node
from zero3_ckpt._weights import Weight

Shares = dict[Weight, Tensor | None]  # One call's part of each shared weight's gradient.


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """One call of a module. Its nodes have the sequence numbers from `start` up to `end`."""

    module: nn.Module | None  # This is None where backward needs a weight outside every call.
    start: int
    caller: Call | None = None
    end: int | None = None  # This is None while its forward runs.
    weights: Sequence[Weight] = ()  # Its own, and those that it reads from other modules.
    trained: Sequence[Weight] = ()  # Those whose gradients are reduced when it closes.
    region: Region | None = None
    # For each weight, the number of calls that wait for the same backward. This may differ between ranks.
    call_counts: Counter[Weight] | None = None

    # The rest matters only while its forward runs.
    inputs: Any = None
    handled_error: BaseException | None = None  # The `except` block that it was called from, if any.
    recomputed: bool = False  # A non-reentrant checkpoint repeats it, and drops the nodes that it makes.
    versions: int = 0  # The sum of its weights' version counters.
    gathered_by_user: Sequence[Weight] = ()
    input_nodes: Collection[Node] = ()  # These are noted only where another thread may have numbered them.

    def __repr__(self) -> str:
        return f"<call of {type(self.module).__name__}>"


@dataclass(eq=False, slots=True, repr=False)
class Region:
    """The calls under one non-reentrant checkpoint."""

    start: int
    caller: Call | None = None  # The innermost call around the checkpoint.
    uses: list[Sequence[Weight]] = field(default_factory=list)  # The weights of each call.
    weights: dict[Weight, int] = field(default_factory=dict)  # For each, the start of the earliest call that uses it.
    size: int = 0

    def add(self, weights: Sequence[Weight], start: int) -> None:
        self.uses.append(weights)
        for weight in weights:
            if weight not in self.weights:
                self.size += weight.size
            self.weights[weight] = min(start, self.weights.get(weight, start))


class Gathers(Protocol):
    """Keeps a weight gathered while it has a holder."""

    def acquire(self, holder: object, weights: Sequence[Weight]) -> None: ...
    def release(self, holder: object, weights: Collection[Weight]) -> None: ...
    def use(self, weights: Sequence[Weight]) -> None:
        """Makes weights that are already held safe to read on the current stream."""


class GradientSink(Protocol):
    """Takes each call's gradients. `opening` is the only one of these that may start a collective."""

    def may_divert(self, weight: Weight) -> bool: ...
    def opening(self, weights: Sequence[Weight]) -> None: ...
    def share_computed(self, earlier: Tensor | None) -> None: ...
    def closed(self, weights: Sequence[Weight], due: Sequence[Weight], shares: Shares) -> None: ...


class BackwardListener(Protocol):
    """Hears of the outermost graph task."""

    def backward_began(self) -> None: ...
    def backward_ended(self) -> None: ...
    def backward_failed(self) -> None: ...
