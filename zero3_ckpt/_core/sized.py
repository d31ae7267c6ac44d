"""All that planning has to know of a weight. So `zero3-ckpt report` can plan a recorded step, without torch."""

from collections.abc import Collection, Hashable, Iterable
from operator import attrgetter
from typing import Protocol, TypeVar


class SizedWeight(Hashable, Protocol):
    """A `ShardedParam`, or a report's record of one."""

    index: int  # This is the same on every rank.
    size: int  # In elements.

    @property
    def trained_by(self) -> Collection[object]:
        """This is empty for a frozen weight."""

    @property
    def parameter(self) -> object:
        """DeepSpeed's parameter, if there is one."""


Weight = TypeVar("Weight", bound=SizedWeight)


def size_of(weights: Iterable[SizedWeight]) -> int:
    return sum(map(attrgetter("size"), weights))
