"""Spends the memory that DeepSpeed's two limits grant on a predicted cycle of passes.

[Note: the limits as a cache]
The cycle is laid out as *slots*: one for each bucket, and an empty one after each pass, in which the user's code runs.
In every slot, the bucket in use and the next one of the same pass are gathered, whatever the limits. The slot's *room*
is what `stage3_max_live_parameters` leaves beside those two, up to `stage3_max_reuse_distance`. The plan spends
that room in two rounds.

1. A weight that stays gathered between two of its uses saves an all-gather, however long that *gap* is. So the shortest
   gaps are filled first. They lie at the turn from forward to backward, between calls and micro-batches, and for frozen
   weights also around the optimizer's step.
2. Whatever room is left lets the remaining all-gathers start early, so that the network works while kept weights are
   in use. None starts before its own pass, because the user's code must find no weight in flight.
"""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from zero3_ckpt._core.gathers.record import Bucket, Pass
from zero3_ckpt._core.param import ShardedParam, size_of
from zero3_ckpt._core.sizes import Sizes

# Starting a gather takes the host a while, in which the device may have nothing to compute. So a slot starts few.
_EARLY_GATHERS_IN_A_SLOT = 2


@dataclass(eq=False, slots=True)
class Slot:
    """What happens while one bucket is in use."""

    index: int
    bucket: Bucket
    following: Bucket | None  # The next bucket of the same pass.
    room: int
    gathered_at: int  # The index of the slot in which this bucket's all-gather starts.
    kept: set[ShardedParam] = field(default_factory=set)  # Those of its weights that stay until their next use.
    arriving_size: int = 0  # The elements that have to be gathered for it, because they were not kept.
    early: list[Bucket] = field(default_factory=list)  # The buckets after `following` whose all-gathers start here.


class Plan:
    """Says for each slot of a cycle what is gathered and kept. `History` makes it, and a `Prefetcher` follows it."""

    def __init__(self, passes: Sequence[Pass], ends_in_step: bool, sizes: Sizes) -> None:
        """The passes are expected to repeat. If an optimizer's step lies between, no trained weight outlasts it."""
        self.slots: list[Slot] = []
        self.first_slots: list[int] = []  # The index of each pass's first slot.
        for one_pass in passes:
            self.first_slots.append(len(self.slots))
            self._add_slots(one_pass, sizes)
        self._used_in: dict[ShardedParam, list[int]] = defaultdict(list)
        for slot in self.slots:
            for weight in slot.bucket.weights:
                self._used_in[weight].append(slot.index)
        self._keep_over_shortest_gaps(ends_in_step)
        self._start_gathers_early()

    def has(self, weight: ShardedParam) -> bool:
        return weight in self._used_in

    def is_gathered(self, weight: ShardedParam, slot: Slot) -> bool:
        """Whether one of its weights, which the slot's own bucket lacks, is kept or gathered ahead in that slot."""
        previous, following = self._uses_around(weight, slot)
        return weight in previous.kept or following.gathered_at <= slot.index < following.index

    def slots_until_use(self, weight: ShardedParam, slot: Slot) -> int:
        if not self.has(weight):
            return len(self.slots)
        return (self._uses_around(weight, slot)[1].index - slot.index) % len(self.slots)

    def gathered_elements(self) -> int:
        """The size of all all-gathers in one cycle."""
        return sum(slot.arriving_size for slot in self.slots)

    def _uses_around(self, weight: ShardedParam, slot: Slot) -> tuple[Slot, Slot]:
        indices = self._used_in[weight]
        place = bisect_right(indices, slot.index)
        return self.slots[indices[place - 1]], self.slots[indices[place % len(indices)]]

    def _add_slots(self, one_pass: Pass, sizes: Sizes) -> None:
        first = len(self.slots)
        # The empty bucket at the end stands for the user's code.
        for bucket, following in itertools.zip_longest([*one_pass.buckets, Bucket()], one_pass.buckets[1:]):
            needed = bucket.size
            if following is not None:
                needed += size_of([weight for weight in following.weights if weight not in bucket.weights])
            room = max(0, min(sizes.max_kept, sizes.max_live - needed))
            index = len(self.slots)
            self.slots.append(Slot(index, bucket, following, room, max(first, index - 1), arriving_size=bucket.size))

    def _keep_over_shortest_gaps(self, ends_in_step: bool) -> None:
        count = len(self.slots)
        gaps: dict[tuple[int, int], list[ShardedParam]] = defaultdict(list)
        for weight, indices in self._used_in.items():
            for gap in itertools.pairwise(indices):
                gaps[gap].append(weight)
            if not (ends_in_step and weight.trained_by):
                gaps[indices[-1], indices[0] + count].append(weight)
        two_cycles = self.slots * 2
        for start, end in sorted(gaps, key=lambda gap: (gap[1] - gap[0], gap)):
            target = two_cycles[end]
            # From the slot in which its next all-gather would start, a weight takes no room that it would not anyway.
            between = two_cycles[start + 1 : end - (target.index - target.gathered_at)]
            kept = gaps[start, end]
            if between:
                kept = _that_fit(kept, min([slot.room for slot in between]))
            if kept:
                size = size_of(kept)
                for slot in between:
                    slot.room -= size
                self.slots[start].kept.update(kept)
                target.arriving_size -= size

    def _start_gathers_early(self) -> None:
        for first, end in itertools.pairwise([*self.first_slots, len(self.slots)]):
            earliest = first  # Gathers start in the order of their uses.
            for target in self.slots[first:end]:
                if not target.arriving_size:
                    continue
                start = target.gathered_at
                while start > earliest and self._can_start(self.slots[start - 1], target.arriving_size):
                    start -= 1
                    self.slots[start].room -= target.arriving_size
                if start < target.gathered_at:
                    self.slots[start].early.append(target.bucket)
                    target.gathered_at = start
                earliest = start

    @staticmethod
    def _can_start(slot: Slot, size: int) -> bool:
        return size <= slot.room and len(slot.early) < _EARLY_GATHERS_IN_A_SLOT


def _that_fit(weights: list[ShardedParam], room: int) -> list[ShardedParam]:
    """As many elements as fit the room, starting with the largest weights."""
    chosen = []
    for weight in sorted(weights, key=lambda weight: (-weight.size, weight.index)):
        if weight.size <= room:
            chosen.append(weight)
            room -= weight.size
    return chosen
