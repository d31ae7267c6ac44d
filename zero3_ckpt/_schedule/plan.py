"""The record of one forward or backward, cut into the groups that are gathered together."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

from zero3_ckpt._weights import Weight, size_of

Use = tuple[Weight, ...]  # The sharded weights that one call acquires.
RETURN: Use = ()  # This marks where control went back to the user's code.


@dataclass(eq=False, slots=True)
class Group:
    """Consecutive uses that are together no larger than a block, or else a single use."""

    size: int = 0
    weights: dict[Weight, int] = field(default_factory=dict)  # For each, the position of its last use here.
    following: "Group | None" = None


class Plan:
    def __init__(self, uses: list[Use], most_in_group: int) -> None:
        self.uses = uses
        self.groups: list[Group] = []  # The group of each use.
        self._positions: dict[Use, list[int]] = defaultdict(list)
        group, has_returned = Group(), False
        for position, use in enumerate(uses):
            added = size_of([weight for weight in use if weight not in group.weights])
            if added and group.weights and (has_returned or group.size + added > most_in_group):
                group.following = Group()
                group, added = group.following, size_of(use)
            has_returned = use == RETURN
            group.size += added
            group.weights.update(dict.fromkeys(use, position))
            self.groups.append(group)
            self._positions[use].append(position)

    def find(self, use: Use, start: int) -> int | None:
        """Where a use that was not expected at `start` fits: further on if possible, and else from the beginning."""
        positions = self._positions.get(use)
        return positions[bisect_left(positions, start) % len(positions)] if positions else None

    def worth_keeping(self, most_kept: int, most_live: int) -> set[Weight]:
        """As many weights as the limits allow, largest group first, with room left to gather the others in turn."""
        groups = sorted(dict.fromkeys(self.groups), key=lambda group: -group.size)
        kept: set[Weight] = set()
        passed_over: list[Group] = []
        kept_size = 0
        for index, group in enumerate(groups):
            added = size_of([weight for weight in group.weights if weight not in kept])
            others = [*passed_over[:2], *groups[index + 1 : index + 4]]
            # A tied embedding is in two groups, and needs room only once.
            sizes = [
                size_of([w for w in other.weights if w not in kept and w not in group.weights]) for other in others
            ]
            room = sum(sorted(sizes)[-2:])  # One is in use, and one on its way.
            if kept_size + added <= min(most_kept, most_live - room):
                kept.update(group.weights)
                kept_size += added
            else:
                passed_over.append(group)
        return kept
