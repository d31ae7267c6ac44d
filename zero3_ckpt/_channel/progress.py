"""How far this rank has got, in terms that other ranks can compare with their own."""

import concurrent.futures.thread
import sys
import threading
import time
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch.distributed as dist

from zero3_ckpt._channel.meetings import Position
from zero3_ckpt._compat import process_groups
from zero3_ckpt._core.ranks.log import CollectiveLog

LONGEST_CHANGE = 300.0  # In seconds. A step on NVMe may take minutes.


class Progress:
    """Counts the patch's own events that need all ranks of one channel. The channel's thread only reads it."""

    def __init__(self, ranks: tuple[int, ...], log: CollectiveLog) -> None:
        self._ranks = ranks
        self._log = log
        self._other_events = 0
        self._latest_change = (0, log.length)  # The version, and the count of events when it was reached.
        self._collectives_before = process_groups.collectives_started(ranks)
        self._blocked: tuple[Hashable, float] = (None, 0.0)  # What the model's thread was last seen in, and since when.
        self._caller = threading.current_thread()  # The one that has last called a model.
        self.round: object = None  # With uneven ranks, this stands for the round that the model's thread waits in.
        self.latest_call: list[Any] | None = None  # The topic of its latest call of a model, and where that began.
        self.may_be_alone = False  # Its code has used a weight outside every call, as saving does.
        # A thread that saves in the background holds this while it reads, so that a step cannot tear the weight.
        self.no_change = threading.RLock()
        self._changer: threading.Thread | None = None
        self.has_begun_change = False
        self.is_torn = False  # The latest change raised on this rank, and may have been finished on others.

    def version(self) -> int:
        """Counts the changes to the shards. Each needs all ranks, so no rank can begin one while another reads."""
        return self._latest_change[0]

    def position(self) -> Position:
        """The version, and the events since. A rank with a higher one has begun something that this one has not."""
        version, events_before = self._latest_change
        return [version, self._log.length + self._other_events - events_before]

    def note_event(self) -> None:
        """Call this before something that needs all ranks and is not in the log of collectives."""
        self._other_events += 1

    @contextmanager
    def changing_shards(self, has_begun: bool = True) -> Iterator[None]:
        """Pass False if the ranks may yet stop without a change, and set `has_begun_change` once they cannot."""
        with self.no_change:
            outer_changer, self._changer = self._changer, threading.current_thread()
            self.has_begun_change = has_begun
            is_torn = True
            try:
                yield
                is_torn = False
            finally:
                self._changer = outer_changer
                if self.has_begun_change or not is_torn:
                    self.is_torn = is_torn
                    self._latest_change = (self.version() + 1, self._log.length + self._other_events)
                    self._collectives_before = process_groups.collectives_started(self._ranks)

    @contextmanager
    def pausing_change(self) -> Iterator[None]:
        """Surrounds a part of a change in which every shard is as it was."""
        changer, self._changer = self._changer, None
        try:
            yield
        finally:
            self._changer = changer

    def is_changing(self) -> bool:
        return self._changer is not None

    def wait_for_change(self, seconds: float) -> bool:
        """Returns whether no other thread is changing shards. Unlike a timed `acquire`, it is safe to interrupt."""
        deadline = time.monotonic() + seconds
        while self._changer not in (None, threading.current_thread()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def call_begins(self, topic: str) -> None:
        self.latest_call = [topic, self.position()]
        self._caller = threading.current_thread()

    def model_thread(self) -> threading.Thread:
        """Before Python 3.13, an interrupted `is_alive()` would mark the thread as dead."""
        return self._caller if self._caller in threading.enumerate() else threading.main_thread()

    def model_frame(self) -> FrameType | None:
        """Where the model's thread is. A pool's idle worker goes on only when the main thread gives it work."""
        frames = sys._current_frames()
        frame = frames.get(self.model_thread().ident or 0)
        is_idle = frame is None or frame.f_globals is vars(concurrent.futures.thread)
        return frames.get(threading.main_thread().ident or 0) if is_idle else frame

    def collectives_since_change(self) -> Counter[str]:
        """By group. Sends and other threads move these too, so they never decide alone where a rank is."""
        return process_groups.collectives_started(self._ranks) - self._collectives_before

    def default_collectives(self) -> int:
        """Those of the default group, which the program's other threads keep away from."""
        world = dist.group.WORLD
        return 0 if world is None else self.collectives_since_change()[world.group_name]

    def seconds_blocked(self, default_collectives: int, others_have_a_group: bool) -> float | None:
        """How long the model's thread has been seen waiting in one collective of all these ranks, if it is.

        The arguments describe the ranks that ask. A thread that stands still may wait for a collective that they lack.
        """
        frame = self.model_frame()
        if destruction := process_groups.running_destruction(frame):
            # NCCL's lasts until the node's other ranks have destroyed their group too, or have exited.
            wait = self.round or (destruction if others_have_a_group else None)
        else:
            wait = self.round or process_groups.running_collective(frame, self._ranks)
            if wait is None and self.default_collectives() > default_collectives:
                # Ranks without a group count no collectives, so only a visible wait is taken for one of those.
                is_credible = others_have_a_group or process_groups.is_waiting(frame)
                wait = process_groups.possible_wait(frame) if is_credible else None
        if wait != self._blocked[0]:
            self._blocked = (wait, time.monotonic())
        return None if wait is None else time.monotonic() - self._blocked[1]
