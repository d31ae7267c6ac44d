"""The record of one forward or backward, cut into the buckets that are gathered together."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Generic

from zero3_ckpt._core.sized import Weight, size_of

BACKWARD = "backward"  # The kind of a backward. That of a forward is the module that it starts with.
Use = tuple[Weight, ...]  # The sharded weights that one call acquires.
RETURN: tuple[()] = ()  # This marks where control went back to the user's code.


@dataclass(eq=False, slots=True)
class Bucket(Generic[Weight]):
    """Consecutive uses that are gathered together. They are no larger than a block, unless there is only one."""

    size: int = 0
    weights: dict[Weight, int] = field(default_factory=dict)  # For each, the position of its last use here.


class Pass(Generic[Weight]):
    """One backward, or one call of the model with whatever modules the loop calls directly after it."""

    def __init__(self, kind: object, uses: tuple[Use[Weight], ...], bucket_size: int) -> None:
        self.kind = kind
        self.uses = uses
        self.weights: set[Weight] = set().union(*uses)
        self.buckets: list[Bucket[Weight]] = [Bucket()]
        self.bucket_indices: list[int] = []  # For each use, the index of its bucket.
        self._positions: dict[Use[Weight], list[int]] = defaultdict(list)
        has_returned = False
        for position, use in enumerate(uses):
            bucket = self.buckets[-1]
            added = size_of([weight for weight in use if weight not in bucket.weights])
            if added and bucket.weights and (has_returned or bucket.size + added > bucket_size):
                bucket = Bucket()
                self.buckets.append(bucket)
                added = size_of(use)
            has_returned = use == RETURN
            bucket.size += added
            bucket.weights.update(dict.fromkeys(use, position))
            self.bucket_indices.append(len(self.buckets) - 1)
            self._positions[use].append(position)

    def find(self, use: Use[Weight], start: int) -> int | None:
        """Where a use that was not expected at `start` fits: further on if possible, and else from the beginning."""
        positions = self._positions.get(use)
        return positions[bisect_left(positions, start) % len(positions)] if positions else None
