"""Finds out whether all ranks are about to do the same thing, without a collective that could hang.

[Note: meetings]
A meeting is a counter in the rendezvous store, named after its topic. A rank adds one to it and waits until it is
full. A rank that gives up closes it with a compare-and-set, which fails if the counter has filled meanwhile.
So either all ranks see it full, or none does.

A read gives up after a moment, and asks the others for their shards instead. A write cannot be made alone, and the
others may only be slow. So it posts a notice, and gives up only when a rank answers that it has gone further.

A save waits for all ranks on stock too, so it must never give up on one that will come. Sends and other threads also
move a rank's position. So the rank that answers must also have finished, have gone on training, or be stuck.
"""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass

import torch.distributed as dist

from zero3_ckpt._access.progress import FINISHED, Position, Progress
from zero3_ckpt._core.ranks.roll_call import within

LONGEST_WAIT = 1800.0  # In seconds. This is torch's own default for a collective.
_LONGEST_SILENCE = 300.0  # A rank that is writing a large file may hold Python's lock for minutes.
_LONGEST_GOODBYE = 2.0
_CLOSED = -(2**30)
_QUIET_WAIT = 0.02  # Ranks that arrive within this time of each other post no notice.
NOTICE = "notice"
_FURTHEST = "furthest"
_LATEST_CALL = "latest call"
_EXIT = "exit"
_SAVE = "save"
_LEFT_SAVE_OUT = "left the save out"
_SLOW_SAVE = 60.0
_STILL_WAITING = (
    f"zero3_ckpt: rank 0 has waited {_SLOW_SAVE:g} s for the others. A save has to be called on every rank."
)
CALL = "call"
CAST = "cast"  # The topic of a cast starts with this word.


def pauses(longest: float) -> Iterator[float]:
    """Times to sleep between polls. They grow, so that polling adds about a tenth to a wait of any length."""
    pause = 1e-4
    while True:
        yield pause
        pause = min(1.1 * pause, longest)


@dataclass(frozen=True)
class Notice:
    """Says that a rank waits for all others."""

    rank: int
    position: Position
    topic: str
    logged: int = 0  # How many of the patch's own collectives that rank has started.

    def encode(self) -> str:
        return json.dumps(astuple(self))

    @staticmethod
    def decode(text: bytes) -> "Notice | None":
        if fields := json.loads(text):
            rank, position, topic, logged = fields
            return Notice(rank, tuple(position), topic, logged)
        return None


def prepare(store: dist.Store) -> None:
    """Creates the keys that are polled, since reading a key that is missing would block."""
    store.compare_set(NOTICE, "", "null")
    store.compare_set(_FURTHEST, "", "[0, 0]")
    store.compare_set(_LATEST_CALL, "", "[]")
    store.compare_set(_LEFT_SAVE_OUT, "", "none")


def answer(store: dist.Store, notice: Notice, progress: Progress) -> bool:
    """Tells a waiting rank what this one is doing. Returns whether this one has passed over a write."""
    position = progress.position()
    if notice.topic.startswith(_SAVE):
        has_gone_on = position == FINISHED or progress.log.length > notice.logged
        if position > notice.position and (has_gone_on or progress.is_stuck_in_a_collective()):
            store.set(_LEFT_SAVE_OUT, notice.topic)
        return False
    if progress.latest_call == notice.position:
        store.set(_LATEST_CALL, json.dumps(notice.position))
    if notice.topic == _EXIT:
        if position == FINISHED:
            return False
        store.add("signs of life", 1)
    if position > notice.position:
        store.set(_FURTHEST, json.dumps(position))
    is_write = not notice.topic.startswith((_EXIT, CALL, CAST))
    return is_write and position > notice.position and position[0] == notice.position[0]


class Meetings:
    """This rank's side of the meetings of one set of ranks. `Peers` calls it, from the thread that runs the model."""

    def __init__(self, store: dist.Store, rank: int, size: int, progress: Progress) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._progress = progress
        self._opened: list[str] = []  # The counters that this rank has to delete.
        self._saves = 0
        self._attempts_to_save = 0

    def try_to_meet(self, topic: str, gives_up: Callable[[float], bool]) -> bool:
        """Returns whether all ranks came. They have then also started the same collectives, so one more is safe."""
        return self._meet(f"{self._progress.position()}/{topic}", gives_up)

    def insist(self, topic: str, longest_wait: float = LONGEST_WAIT) -> bool:
        """Waits for all ranks. Returns False if one has gone past this point, or insists on something else."""
        own = Notice(self._rank, self._progress.position(), topic)
        epoch = own.position[0]

        def gives_up(waited: float) -> bool:
            if waited < _QUIET_WAIT:
                return False
            other = Notice.decode(self._store.get(NOTICE))
            if other is not None and other.position[0] == epoch and other.topic != topic:
                return True
            return self._furthest(own) > own.position or waited > longest_wait

        have_met = self._meet(f"{epoch}/{topic}", gives_up)
        self._store.compare_set(NOTICE, own.encode(), "null")
        return have_met

    def all_make_a_call(self) -> bool:
        """Whether the others call a model here too. Some may have begun it without asking."""
        position = self._progress.position()
        return self.insist(CALL) or tuple(json.loads(self._store.get(_LATEST_CALL))) == position

    def all_come_to_save(self, what: str, longest_wait: float) -> bool:
        """Ranks that save different things do not meet, since they would go on to different collectives."""
        self._attempts_to_save += 1
        purpose = f"{_SAVE} {what}"
        topic = f"{purpose}, attempt {self._attempts_to_save} of rank {self._rank}"
        own = Notice(self._rank, self._progress.position(), topic, self._progress.log.length)
        has_spoken = False

        def gives_up(waited: float) -> bool:
            nonlocal has_spoken
            if waited < _QUIET_WAIT:
                return False
            if waited > _SLOW_SAVE and self._rank == 0 and not has_spoken:
                has_spoken = True
                print(_STILL_WAITING, file=sys.stderr)
            other = Notice.decode(self._store.get(NOTICE)) or own
            is_saving = other.position[0] == own.position[0] and other.topic.startswith(_SAVE)
            if is_saving and not other.topic.startswith(purpose):
                return True
            self._store.set(NOTICE, own.encode())
            return self._store.get(_LEFT_SAVE_OUT).decode() == topic or waited > longest_wait

        try:
            have_met = self._meet(f"{purpose}/{self._saves}", gives_up, longest_pause=max(0.05, self._size / 1000))
        finally:
            self._store.compare_set(NOTICE, own.encode(), "null")
        self._saves += have_met
        return have_met

    def wait_until_all_finish(self) -> None:
        """Returns sooner if the others are dead, or have started a collective that would wait for this rank forever.

        Raises DistError if the store cannot be reached.
        """
        own = Notice(self._rank, self._progress.position(), _EXIT)
        self._progress.has_finished = True
        within(_LONGEST_SILENCE, lambda: self._store.add("finished", 1))

        def poll() -> tuple[int, Position, int]:
            return self._store.add("finished", 0), self._furthest(own), self._store.add("signs of life", 0)

        signs_of_life = 0
        last_sign = time.monotonic()
        for pause in pauses(longest=0.2):
            finished, furthest, latest = within(_LONGEST_SILENCE, poll)
            if finished == self._size or own.position < furthest < FINISHED:
                return
            if latest != signs_of_life:
                signs_of_life = latest
                last_sign = time.monotonic()
            if time.monotonic() - last_sign > _LONGEST_SILENCE:
                return
            time.sleep(pause)

    def say_goodbye(self) -> None:
        """Rank 0 may host the store, and a rank that was still polling it would print an error."""
        gone = within(_LONGEST_GOODBYE, lambda: self._store.add("gone", 1))
        deadline = time.monotonic() + _LONGEST_GOODBYE
        while self._rank == 0 and gone < self._size and time.monotonic() < deadline:
            time.sleep(0.01)
            gone = self._store.add("gone", 0)

    def _furthest(self, own: Notice) -> Position:
        """Posts the notice, and returns the position of a rank that has answered one."""
        self._store.set(NOTICE, own.encode())
        return tuple(json.loads(self._store.get(_FURTHEST)))

    def _meet(self, name: str, gives_up: Callable[[float], bool], longest_pause: float = 0.05) -> bool:
        start = time.monotonic()
        for attempt in itertools.count():
            key = f"{name}/{attempt}"
            if (present := self._store.add(key, 1)) > 0:
                break
        is_first = present == 1
        waits = pauses(longest_pause)
        try:
            while 0 < present < self._size and not gives_up(time.monotonic() - start):
                time.sleep(next(waits))
                present = self._store.add(key, 0)
        finally:
            while 0 < present < self._size:
                present = int(self._store.compare_set(key, str(present), str(_CLOSED)))
        have_met = present == self._size
        if have_met:
            self._progress.begin_epoch()
            # Every rank has come here, so none is still polling an earlier counter.
            while self._opened:
                self._store.delete_key(self._opened.pop())
        if is_first:
            self._opened.append(key)
        return have_met
