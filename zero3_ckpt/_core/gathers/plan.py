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
   in use. A pass's first all-gather has no computation to overlap with, so it may start in the pass before.
"""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from zero3_ckpt._core.gathers.record import Bucket, Pass
from zero3_ckpt._core.sized import Weight, size_of
from zero3_ckpt._core.sizes import Sizes

# Starting a gather takes the host a while, in which the device may have nothing to compute. So a slot starts few.
_EARLY_GATHERS_IN_A_SLOT = 2


@dataclass(eq=False, slots=True)
class Slot(Generic[Weight]):
    """What happens while one bucket is in use."""

    index: int
    bucket: Bucket[Weight]
    following: Bucket[Weight] | None  # The next bucket of the same pass.
    room: int
    lead: int  # How many slots earlier this bucket's all-gather starts.
    kept: set[Weight] = field(default_factory=set)  # Those of its weights that stay until their next use.
    arriving: set[Weight] = field(default_factory=set)  # Those that were not kept, and have to be gathered.
    # The all-gathers that start here for buckets beyond `following`.
    early: list[list[Weight]] = field(default_factory=list)


class Plan(Generic[Weight]):
    """Says for each slot of a cycle what is gathered and kept. `History` makes it, and a `Prefetcher` follows it."""

    def __init__(self, passes: Sequence[Pass[Weight]], ends_in_step: bool, sizes: Sizes) -> None:
        """The passes are expected to repeat. If an optimizer's step lies between, no trained weight outlasts it."""
        self._bucket_size = sizes.gather_bucket
        self.slots: list[Slot[Weight]] = []
        self.first_slots: list[int] = []  # The index of each pass's first slot.
        for one_pass in passes:
            self.first_slots.append(len(self.slots))
            self._add_slots(one_pass, sizes)
        self._used_in: dict[Weight, list[int]] = defaultdict(list)
        for slot in self.slots:
            for weight in slot.bucket.weights:
                self._used_in[weight].append(slot.index)
        self._keep_over_shortest_gaps(ends_in_step)
        for first, end in itertools.pairwise([*self.first_slots, len(self.slots)]):
            self._start_gathers_early(self.slots[first:end])
            self._gather_for_next_pass(self.slots[first:end], crosses_step=ends_in_step and end == len(self.slots))

    def has(self, weight: Weight) -> bool:
        return weight in self._used_in

    def is_gathered(self, weight: Weight, slot: Slot[Weight]) -> bool:
        """Whether one of its weights, which the slot's own bucket lacks, is kept or gathered ahead in that slot."""
        previous, following = self._uses_around(weight, slot)
        return weight in previous.kept or (following.index - slot.index) % len(self.slots) <= following.lead

    def slots_until_use(self, weight: Weight, slot: Slot[Weight]) -> int:
        if not self.has(weight):
            return len(self.slots)
        return (self._uses_around(weight, slot)[1].index - slot.index) % len(self.slots)

    def _uses_around(self, weight: Weight, slot: Slot[Weight]) -> tuple[Slot[Weight], Slot[Weight]]:
        indices = self._used_in[weight]
        place = bisect_right(indices, slot.index)
        return self.slots[indices[place - 1]], self.slots[indices[place % len(indices)]]

    def _add_slots(self, one_pass: Pass[Weight], sizes: Sizes) -> None:
        first = len(self.slots)
        # The empty bucket at the end stands for the user's code.
        for bucket, following in itertools.zip_longest([*one_pass.buckets, Bucket()], one_pass.buckets[1:]):
            needed = bucket.size
            if following is not None:
                needed += size_of([weight for weight in following.weights if weight not in bucket.weights])
            room = max(0, min(sizes.max_kept, sizes.max_live - needed))
            lead = 0 if len(self.slots) == first else 1
            self.slots.append(Slot(len(self.slots), bucket, following, room, lead, arriving=set(bucket.weights)))

    def _keep_over_shortest_gaps(self, ends_in_step: bool) -> None:
        count = len(self.slots)
        gaps: dict[tuple[int, int], list[Weight]] = defaultdict(list)
        for weight, indices in self._used_in.items():
            for gap in itertools.pairwise(indices):
                gaps[gap].append(weight)
            gaps[indices[-1], indices[0] + count].append(weight)
        two_cycles = self.slots * 2
        for start, end in sorted(gaps, key=lambda gap: (gap[1] - gap[0], gap)):
            target = two_cycles[end]
            # Keeping it costs room only until its next all-gather would have started. After that it is there anyway.
            between = two_cycles[start + 1 : end - target.lead]
            kept = gaps[start, end]
            if between:
                kept = _that_fit(kept, min([slot.room for slot in between]))
            size = size_of(kept)
            if ends_in_step and end >= count:
                # A block's adapters cannot stay, but their room is left free. They are there beside the kept weights
                # until backward has passed them, and would otherwise hold up the first gather for the next step.
                kept = [weight for weight in kept if not weight.trained_by]
            if kept:
                for slot in between:
                    slot.room -= size
                self.slots[start].kept.update(kept)
                target.arriving.difference_update(kept)

    def _start_gathers_early(self, slots: list[Slot[Weight]]) -> None:
        """Within one pass, gathers start in the order of their uses."""
        earliest = 0
        for position, target in enumerate(slots):
            if target.arriving:
                self._move_up(target, slots[earliest : position - target.lead])
                earliest = position - target.lead

    def _gather_for_next_pass(self, slots: list[Slot[Weight]], crosses_step: bool) -> None:
        """This gather comes after all of the pass's own. It is finished before the user's code runs."""
        target = self.slots[(slots[-1].index + 1) % len(self.slots)]
        if not target.arriving or (crosses_step and any(weight.trained_by for weight in target.arriving)):
            return
        earliest = 0
        for position, slot in enumerate(slots):
            if not target.arriving.isdisjoint(slot.bucket.weights):
                earliest = position + 1
            elif slot.arriving:
                earliest = max(earliest, position - slot.lead)
        self._move_up(target, slots[earliest:])

    def _move_up(self, target: Slot[Weight], before: list[Slot[Weight]]) -> None:
        """Starts the target's all-gather in the earliest of these slots from which on there is room for it."""
        size = size_of(target.arriving)
        passed = []
        for slot in reversed(before):
            is_busy = len(slot.early) >= _EARLY_GATHERS_IN_A_SLOT and not self._can_join(slot, size)
            if size > slot.room or is_busy:
                break
            passed.append(slot)
        if not passed or not passed[-1].bucket.weights:  # Nothing starts while the user's code runs.
            return
        start = passed[-1]
        if not self._can_join(start, size):
            start.early.append([])
        start.early[-1] += [weight for weight in target.bucket.weights if weight in target.arriving]
        target.lead += len(passed)
        for slot in passed:
            slot.room -= size

    def _can_join(self, slot: Slot[Weight], size: int) -> bool:
        """Small gathers share a collective, as those of adapters do whose blocks were kept."""
        return bool(slot.early) and size_of(slot.early[-1]) + size <= self._bucket_size


def _that_fit(weights: list[Weight], room: int) -> list[Weight]:
    """As many elements as fit the room, starting with the largest weights."""
    chosen = []
    for weight in sorted(weights, key=lambda weight: (-weight.size, weight.index)):
        if weight.size <= room:
            chosen.append(weight)
            room -= weight.size
    return chosen
