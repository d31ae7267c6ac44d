"""The protocol by which ranks that call different modules still issue the same collectives.

[Note: uneven ranks]
Before a rank gathers or reduces, it says so in a *round*: one small bitwise OR on the host, in which every rank
takes part. All ranks then carry out the union of the requests, in the order of the weights' indices. A rank that
needs nothing more would leave the others waiting. So before it returns to the user's code it stops at a `Point`,
and serves requests until every rank has come to that point or a later one.

A rank that entered a collective of the program's own would stop serving too. So it first stops at a *barrier*,
and issues the collective only when all members of its group are there. That also gives NCCL one order on every rank.

After each round, the ranks that go on are those with requests, or else those whose barrier is complete, or else
those at the earliest point.
"""

import itertools
import secrets
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from typing import NoReturn, Protocol

from zero3_ckpt._channel.channel import Channel
from zero3_ckpt._channel.meetings import Kind
from zero3_ckpt._compat import process_groups
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._errors import RankMismatchError, abbreviate
from zero3_ckpt._model.signals import delaying_handlers
from zero3_ckpt._switches import UNEVEN_RANKS
from zero3_ckpt._uneven.host_group import HostGroup

# In seconds. A rank may rightly be busy for long, as when it writes the model or compiles a module.
_LEAST_TIMEOUT = 1800.0
_SETUP_TIMEOUT = 20.0
_FAILURE_TIMEOUT = 5.0


class Point(IntEnum):
    """Where a rank is, in the order of a training step."""

    REQUEST = 0  # It needs the others for a gather or a reduction.
    CALL_ENDED = 1  # An engine call without gradients has returned.
    LOOP_ENDED = 2  # `generate()` has returned, or the user's code has gathered parameters.
    TRAINING_CALL_ENDED = 3
    MEETING = 4  # It is about to wait for all ranks through the channel, as a write and a save do.
    BACKWARD_BEGINS = 5  # No rank passes this or a later point while another is at a barrier.
    BACKWARD_ENDED = 6
    STEP = 7
    EXIT = 8
    BARRIER = 9


_DOING = {
    Point.REQUEST: "needs",
    Point.CALL_ENDED: "has finished a call without gradients",
    Point.LOOP_ENDED: "has finished generating or gathering",
    Point.TRAINING_CALL_ENDED: "has finished a forward",
    Point.MEETING: "is about to change, save or load weights",
    Point.BACKWARD_BEGINS: "is about to start a backward",
    Point.BACKWARD_ENDED: "has finished a backward",
    Point.STEP: "is about to take an optimizer step",
    Point.EXIT: "is about to destroy its process group or to exit",
    Point.BARRIER: "waits for the others in your own",
}
_ADVICE = (
    "Every rank has to run the same backwards, optimizer steps and collectives of its own. If one failed alone, resume "
    "from the last checkpoint. If a rank is only slow, raise the limit with `zero3-ckpt run --rank-timeout` or "
    "zero3_ckpt.check_ranks(engine, timeout)."
)
# A round's message has a bit for each point, one that says "I have an engine", a field for each rank's barrier, and
# two bits for each weight: gather it, and reduce it.
_HAS_ENGINE = 1 << len(Point)
_HEADER = len(Point) + 1
_FIELD = 64
_SIZE_BITS = 32  # A field has the size of the barrier's group in its lower bits, and that group's number above them.
_setups: Counter[Channel] = Counter()


class Participant(Protocol):
    """One engine's part in the rounds."""

    weights: list[ShardedParam]

    def serve(self, gather: list[ShardedParam], reduce: list[ShardedParam]) -> None:
        """Carries out on this rank what any rank has asked for."""

    def call_ended(self, is_training: bool) -> None:
        """All ranks are in one round, after which some will return a call's outputs to the user's code."""


class Negotiation:
    """Owns the rounds of one set of ranks. All engines share them, because ranks may be in different engines."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        ranks = channel.ranks
        _setups[channel] += 1
        timeout = max(_LEAST_TIMEOUT, process_groups.timeout())
        channel.meet(Kind.OPTIONAL, "set up uneven ranks", timeout)  # This waits for late ranks, and for no others.
        names = channel.exchange(f"uneven ranks {_setups[channel]}", secrets.token_hex(8), _SETUP_TIMEOUT)
        if others := [rank for rank in ranks if rank not in names]:
            raise RankMismatchError(
                f"{UNEVEN_RANKS}=1 is set on rank {channel.rank}, but rank {abbreviate(others)} runs without it. "
                "Set it on every rank."
            )
        self._name = names[ranks[0]]
        self._ranks = set(ranks)
        self._index = ranks.index(channel.rank)
        self._first_slot = _HEADER + _FIELD * len(ranks)
        self._names = itertools.count()  # No topic, and no group's name, may be used twice.
        self._group: HostGroup | None = None
        self._slots: list[tuple[Participant, ShardedParam] | None] = []
        self._slots_of: dict[Participant, dict[ShardedParam, int]] = {}
        self._is_in_lockstep = False
        self.is_any_rank_further = False  # In the latest round, a rank was at a later point than the earliest.
        self._thread = threading.local()  # A background thread's collectives keep no rank from serving.
        self._listening: ExitStack | None = None
        self.failure: str | None = None
        self._connect(timeout)

    def set_timeout(self, seconds: float) -> None:
        """Every rank has to call this, with the same value."""
        topic = f"{self._name}, timeout {next(self._names)}"
        timeouts = self.channel.exchange(topic, seconds, max(seconds, _SETUP_TIMEOUT))
        if others := [rank for rank in self.channel.ranks if timeouts.get(rank) != seconds]:
            raise RankMismatchError(
                f"Rank {abbreviate(others)} has not set a rank timeout of {seconds:g} s. Set the same on every rank."
            )
        self._connect(seconds)

    def _connect(self, timeout: float) -> None:
        """A new timeout needs a new group, because older torch ignores that of a single gloo operation."""
        self._group = HostGroup(f"{self._name}/{next(self._names)}", self.channel.ranks, timeout)

    def join(self, undo: ExitStack, participant: Participant) -> None:
        """It leaves when `undo` is closed. Slots are never reused, because ranks may leave at different times."""
        weights = participant.weights
        first = len(self._slots)
        self._slots += [(participant, weight) for weight in weights]
        self._slots_of[participant] = {weight: first + offset for offset, weight in enumerate(weights)}
        self._thread.takes_part = True
        if self._listening is None:  # It ends in the first round in which no rank has an engine.
            self._listening = ExitStack()
            process_groups.listen(self._listening, self._wait_at_barrier)
            process_groups.before_destruction(self._listening, self._serve_to_the_end)
            self.channel.before_end.append(self._serve_to_the_end)
            self._listening.callback(self.channel.before_end.remove, self._serve_to_the_end)

        def leave() -> None:
            for slot in self._slots_of.pop(participant).values():
                self._slots[slot] = None

        undo.callback(leave)

    def request(self, participant: Participant, gather: list[ShardedParam], reduce: list[ShardedParam]) -> None:
        slots = self._slots_of[participant]
        gather_bits = sum({1 << slots[weight] for weight in gather})
        reduce_bits = sum({1 << slots[weight] for weight in reduce})
        bits = gather_bits | (reduce_bits << len(self._slots))
        self._round(Point.REQUEST, bits << self._first_slot, [weight.name for weight in (gather or reduce)[:3]])

    def serve_until(self, point: Point) -> None:
        while not self._round(point):
            pass

    def serve_and_explain(self, point: Point) -> None:
        """Like `serve_until`, for a point at which stock would not wait. A long wait is reported."""
        message = f"rank {self.channel.rank} {_DOING[point]}, and serves the uneven ranks until all have come as far."
        with self.channel.explaining_a_long_wait(message):
            self.serve_until(point)

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """Inside this, all ranks are known to issue the same collectives, so those need no barrier."""
        before = self._is_in_lockstep
        self._is_in_lockstep = True
        try:
            yield
        finally:
            self._is_in_lockstep = before

    def _wait_at_barrier(self, group: int, ranks: list[int], collective: str) -> None:
        if self._is_in_lockstep or not hasattr(self._thread, "takes_part"):
            return
        if (size := len(self._ranks.intersection(ranks))) > 1:
            barrier = (group << _SIZE_BITS) | size
            field = barrier << (_HEADER + _FIELD * self._index)
            while self._listening is not None and not self._round(Point.BARRIER, field, [collective]):
                pass

    def _serve_to_the_end(self) -> None:
        """The others may have more batches to evaluate, which needs this rank's process group."""
        if self._slots_of and not self.channel.ending.is_failure():  # A failed rank must not keep the job alive.
            with suppress(RuntimeError):
                self.serve_and_explain(Point.EXIT)
        self._stop("This rank has destroyed its process group, or come to the end of its program.")

    @delaying_handlers()  # One that raised inside a round would leave this rank a round behind the others.
    def _round(self, point: Point, bits: int = 0, details: Sequence[str] = ()) -> bool:
        """Returns whether this rank may go on."""
        if self.failure is not None:
            raise RankMismatchError(self.failure)
        self._thread.takes_part = True
        bits |= 1 << point
        if self._slots_of:
            bits |= _HAS_ENGINE
        assert self._group is not None
        progress = self.channel.progress
        try:
            progress.round = object()
            union = self._group.bitwise_or(bits, length=self._first_slot + 2 * len(self._slots))
        except RuntimeError:
            if not self._slots_of or point is Point.EXIT:
                self._stop("The other ranks have ended.")
                return True
            self._fail(point, details, "Some ranks have stopped taking part")
        except BaseException as error:
            self._stop(f"This rank was interrupted while it waited for the others ({error!r}). {_ADVICE}")
            raise
        finally:
            progress.round = None
        if not union & _HAS_ENGINE:
            self._stop(None)
            return True
        earliest, *later = [other for other in Point if union & (1 << other)]
        self.is_any_rank_further = bool(later)
        if earliest is Point.REQUEST:
            self._serve(union >> self._first_slot, point)
        elif Point.BARRIER in (earliest, *later):
            fields = [(union >> (_HEADER + _FIELD * index)) % 2**_FIELD for index in range(len(self._ranks))]
            counts = Counter(field for field in fields if field)
            if complete := [field for field, count in counts.items() if count == field % 2**_SIZE_BITS]:
                return fields[self._index] in complete
            if earliest >= Point.BACKWARD_BEGINS:
                self._fail(point, details, "Some ranks wait in a collective that the others will not come to")
        elif earliest >= Point.BACKWARD_BEGINS and later and later[-1] >= Point.STEP:
            self._fail(point, details, "Some ranks have skipped a backward or an optimizer step")
        if earliest in (Point.CALL_ENDED, Point.TRAINING_CALL_ENDED):
            with self.lockstep():
                for participant in list(self._slots_of):
                    participant.call_ended(is_training=earliest is Point.TRAINING_CALL_ENDED)
        return point is earliest

    def _serve(self, bits: int, point: Point) -> None:
        requests: dict[Participant, tuple[list[ShardedParam], list[ShardedParam]]] = {}
        for bit in _set_bits(bits):
            if (slot := self._slots[bit % len(self._slots)]) is None:
                self._fail(point, [], "Some ranks use an engine that others have destroyed")
            participant, weight = slot
            to_gather, to_reduce = requests.setdefault(participant, ([], []))
            if bit < len(self._slots):
                to_gather.append(weight)
            else:
                to_reduce.append(weight)
        try:
            with self.lockstep():
                for participant, (to_gather, to_reduce) in requests.items():
                    participant.serve(to_gather, to_reduce)
        except BaseException as error:
            self._stop(f"This rank failed in a collective that the others have begun ({error!r}). {_ADVICE}")
            raise

    def _stop(self, failure: str | None) -> None:
        self.failure = failure
        if failure is not None:
            self._group = None  # This closes its connections, so that the other ranks need not wait.
        if self._listening is not None:
            self._listening.close()
            self._listening = None

    def _fail(self, point: Point, details: Sequence[str], cause: str) -> NoReturn:
        note = f"{_DOING[point]} {', '.join(details)}".strip()
        notes = self.channel.exchange(f"{self._name}, failure", note, _FAILURE_TIMEOUT)
        absent = "does not answer: it has died, is slow, or cannot be reached"
        lines = [f"  rank {rank} {notes.get(rank, absent)}" for rank in self.channel.ranks]
        self._stop("\n".join([f"{cause}. No weight has changed since the last step.", *lines, _ADVICE]))
        raise RankMismatchError(self.failure)


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
