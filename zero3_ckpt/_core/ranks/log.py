"""The running hash of the collectives that this rank has issued."""

from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from operator import attrgetter
from typing import NamedTuple

from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._errors import Zero3CkptError

MODULUS = 2**61 - 1
_MOST_REMEMBERED = 2**14  # On a GPU the host may be many collectives ahead of the one that is stuck.


class Collective(IntEnum):
    """The kinds of entry in the log."""

    ALL_GATHER = 1
    REDUCE = 2
    DISCARD = 3  # Reduced gradients were dropped, which every rank has to do alike.
    STEP = 4
    CACHE_CHECK = 5
    CALL_CHECK = 6
    AGREEMENT = 7
    CLIP = 8  # The step clips by another limit than the config's, which every rank has to do alike too.
    BACKWARD_CACHE_CHECK = 9  # This differs from a forward's, which a rank that repeats a batch alone would make.


class Entry(NamedTuple):
    """One collective, with the log's length and hash just after it."""

    position: int
    hash: int
    collective: Collective
    weight_name: str


class CollectiveLog:
    """What all engines on one set of ranks have done, so that a policy's step also covers its reference's gathers.

    A `CommContext` owns it. `RankCheck` writes it, and the channel's thread reads it.
    """

    def __init__(self) -> None:
        self.length = 0
        self.hash = 0  # It covers the entries since the last step.
        self.recent: deque[Entry] = deque(maxlen=_MOST_REMEMBERED)
        self.gathers = 0
        self.steps = 0
        self.failures: list[tuple[type[Zero3CkptError], str]] = []

    def append(self, collective: Collective, weights: Sequence[ShardedParam]) -> None:
        self.length += 1
        if collective is Collective.ALL_GATHER:
            self.gathers += 1
        self.hash = self.hash_after(collective, weights)
        self.recent.append(Entry(self.length, self.hash, collective, weights[0].name if weights else ""))

    def hash_after(self, collective: Collective, weights: Sequence[ShardedParam]) -> int:
        return hash((self.hash, int(collective), *map(attrgetter("index"), weights))) % MODULUS
