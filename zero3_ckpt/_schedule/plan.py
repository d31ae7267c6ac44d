"""The record of one forward or backward, cut into the groups that are gathered together."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate

from zero3_ckpt._weights import Weight

Use = tuple[Weight, ...]  # The sharded weights that one call acquires.
RETURN: Use = ()  # This marks where control went back to the user's code.


@dataclass(eq=False, slots=True)
class Group:
    """Consecutive uses within one block."""

    end: int = 0
    size: int = 0
    weights: dict[Weight, None] = field(default_factory=dict)
    following: "Group | None" = None


class Plan:
    def __init__(self, uses: list[Use], most_in_group: int) -> None:
        self.uses = uses
        self.offsets = [0, *accumulate(sum(weight.size for weight in use) for use in uses)]  # Elements before each.
        self.groups: list[Group] = []  # The group of each use.
        self._positions: dict[Weight | None, list[int]] = defaultdict(list)
        group, block, has_returned = Group(), None, False
        for position, use in enumerate(uses):
            added = sum(weight.size for weight in set(use).difference(group.weights))
            is_full = group.size + added > most_in_group
            if added and group.weights and (is_full or has_returned or use[0].block != block):
                group.following = Group()
                group, added = group.following, sum(weight.size for weight in set(use))
            if added:
                block = use[0].block
            has_returned = use == RETURN
            group.end, group.size = position + 1, group.size + added
            group.weights.update(dict.fromkeys(use))
            self.groups.append(group)
            for key in use or (None,):
                self._positions[key].append(position)

    def next_use(self, weight: Weight | None, start: int) -> int | None:
        """The weight's first position from `start` on. For None, that of the next return."""
        positions = self._positions.get(weight, ())
        index = bisect_left(positions, start)
        return positions[index] if index < len(positions) else None

    def find(self, use: Use, start: int) -> int | None:
        """Where a use that was not expected at `start` fits: further on if possible, and else from the beginning."""
        for first in (start, 0):
            position = self.next_use(use[0] if use else None, first)
            if position is not None and self.uses[position] == use:
                return position
        return None
