"""The record of one forward or backward, cut into the buckets that are gathered together."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from zero3_ckpt._core.param import ShardedParam, size_of

BACKWARD = "backward"  # The kind of a backward. That of a forward is the module that it starts with.
Use = tuple[ShardedParam, ...]  # The sharded weights that one call acquires.
RETURN: Use = ()  # This marks where control went back to the user's code.


@dataclass(eq=False, slots=True)
class Bucket:
    """Consecutive uses that are gathered together. They are no larger than a block, unless there is only one."""

    size: int = 0
    weights: dict[ShardedParam, int] = field(default_factory=dict)  # For each, the position of its last use here.


class Pass:
    """One backward, or one call of the model with whatever modules the loop calls directly after it."""

    def __init__(self, kind: object, uses: tuple[Use, ...], bucket_size: int) -> None:
        self.kind = kind
        self.uses = uses
        self.buckets = [Bucket()]
        self.bucket_indices: list[int] = []  # For each use, the index of its bucket.
        self._positions: dict[Use, list[int]] = defaultdict(list)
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

    def find(self, use: Use, start: int) -> int | None:
        """Where a use that was not expected at `start` fits: further on if possible, and else from the beginning."""
        positions = self._positions.get(use)
        return positions[bisect_left(positions, start) % len(positions)] if positions else None
