"""How far this rank has got, in terms that other ranks can compare with their own."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from zero3_ckpt._compat import process_groups
from zero3_ckpt._core.ranks.log import CollectiveLog

Position = tuple[int, int]
FINISHED: Position = (2**62, 0)
_STUCK = 5.0  # In seconds.


class Progress:
    """Counts what one set of ranks does together. `Peers` owns it, and the shard server's thread reads it.

    The *version* counts changes to the shards, such as steps and writes. Each needs all ranks, so no rank has a
    later version than one that is reading. The *epoch* counts those and the meetings too.
    """

    def __init__(self, ranks: tuple[int, ...], log: CollectiveLog) -> None:
        self._ranks = ranks
        self.log = log
        self._thread = threading.get_ident()
        self._waiting_since: tuple[Position, float] | None = None
        self.version = 0
        self.has_finished = False
        self.latest_call: Position | None = None  # Where its latest call of a model began.
        # A thread that saves in the background holds this while it reads, so that a step cannot tear the weight.
        self.no_change = threading.RLock()
        self._epoch_start = (0, self._count_collectives())

    @contextmanager
    def changing_shards(self) -> Iterator[None]:
        with self.no_change:
            yield  # A step that raises has changed nothing, and the other ranks may not have begun it.
            self.version += 1
            self.begin_epoch()

    def begin_epoch(self) -> None:
        self._epoch_start = (self._epoch_start[0] + 1, self._count_collectives())

    def call_begins(self) -> None:
        self.latest_call = self.position()

    def call_ended(self) -> None:
        """A call that started no collective must not be taken for the one that another rank is about to make."""
        if self.latest_call == self.position():
            self.latest_call = None

    def position(self) -> Position:
        """The epoch, and the number of collectives that this rank has started in it."""
        if self.has_finished:
            return FINISHED
        epoch, before = self._epoch_start
        return epoch, sum(process_groups.collectives_started(group) - count for group, count in before)

    def is_stuck_in_a_collective(self) -> bool:
        """Whether the model's thread has been inside one collective for some seconds. The caller has to poll this."""
        if not process_groups.is_in_a_collective(self._thread, len(self._ranks)):
            self._waiting_since = None
            return False
        position = self.position()
        if self._waiting_since is None or self._waiting_since[0] != position:
            self._waiting_since = (position, time.monotonic())
        return time.monotonic() - self._waiting_since[1] > _STUCK

    def _count_collectives(self) -> list[tuple[dist.ProcessGroup, int]]:
        groups = process_groups.groups_that_include(self._ranks) if self._ranks else []
        return [(group, process_groups.collectives_started(group)) for group in groups]
