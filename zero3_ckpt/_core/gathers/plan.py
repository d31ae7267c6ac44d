"""The record of one forward or backward, cut into the buckets that are gathered together."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from zero3_ckpt._core.param import ShardedParam, size_of

Use = tuple[ShardedParam, ...]  # The sharded weights that one call acquires.
RETURN: Use = ()  # This marks where control went back to the user's code.


@dataclass(eq=False, slots=True)
class Bucket:
    """Consecutive uses that are gathered together. They are no larger than a block, unless there is only one."""

    size: int = 0
    weights: dict[ShardedParam, int] = field(default_factory=dict)  # For each, the position of its last use here.
    following: "Bucket | None" = None


class Plan:
    """The uses of one pass in their order. A `Prefetcher` expects them again in the next pass of that kind."""

    def __init__(self, uses: list[Use], bucket_size: int) -> None:
        self.uses = uses
        self.buckets: list[Bucket] = []  # The bucket of each use.
        self._positions: dict[Use, list[int]] = defaultdict(list)
        bucket = Bucket()
        has_returned = False
        for position, use in enumerate(uses):
            added = size_of([weight for weight in use if weight not in bucket.weights])
            if added and bucket.weights and (has_returned or bucket.size + added > bucket_size):
                bucket.following = Bucket()
                bucket = bucket.following
                added = size_of(use)
            has_returned = use == RETURN
            bucket.size += added
            bucket.weights.update(dict.fromkeys(use, position))
            self.buckets.append(bucket)
            self._positions[use].append(position)

    def find(self, use: Use, start: int) -> int | None:
        """Where a use that was not expected at `start` fits: further on if possible, and else from the beginning."""
        positions = self._positions.get(use)
        return positions[bisect_left(positions, start) % len(positions)] if positions else None

    def worth_keeping(self, most_kept: int, most_live: int) -> set[ShardedParam]:
        """As many weights as the limits allow, largest bucket first, with room left to gather the others in turn."""
        buckets = sorted(dict.fromkeys(self.buckets), key=lambda bucket: -bucket.size)
        kept: set[ShardedParam] = set()
        passed_over: list[Bucket] = []
        kept_size = 0
        for index, bucket in enumerate(buckets):
            added = size_of([weight for weight in bucket.weights if weight not in kept])
            others = [*passed_over[:2], *buckets[index + 1 : index + 4]]
            # A tied embedding is in two buckets, and needs room only once.
            sizes = [
                size_of([w for w in other.weights if w not in kept and w not in bucket.weights]) for other in others
            ]
            room = sum(sorted(sizes)[-2:])  # One is in use, and one on its way.
            if kept_size + added <= min(most_kept, most_live - room):
                kept.update(bucket.weights)
                kept_size += added
            else:
                passed_over.append(bucket)
        return kept
