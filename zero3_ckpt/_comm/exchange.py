"""The protocol by which ranks that call different modules still issue the same collectives.

[Note: uneven ranks]
Before a rank gathers or reduces, it says so in a *round*: one small bitwise OR on the host, in which every rank
takes part. All ranks then carry out the union of the requests, in the order of the weights' indices. A rank that
needs nothing more would leave the others waiting. So before it returns to the user's code it stops at a `Point`,
and serves requests until every rank has come to that point or a later one.

A rank that entered a collective of the program's own would stop serving too. So it first stops at a *meeting*, and
issues the collective only when all members of its group are there. That also gives NCCL one order on every rank.

After each round, the ranks that go on are those with requests, or else those whose meeting is complete, or else
those at the earliest point.
"""

import atexit
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from typing import Any, NoReturn

import torch.distributed as dist

from zero3_ckpt._comm import meetings
from zero3_ckpt._comm.links import Links
from zero3_ckpt._comm.roll_call import RollCall
from zero3_ckpt._errors import RankMismatchError
from zero3_ckpt._switches import UNEVEN_RANKS
from zero3_ckpt._weights import Weight

# In seconds. Between engine calls, one rank may rightly be busy for as long as DeepSpeed's barriers would wait.
TIMEOUT_WITHIN_A_CALL, TIMEOUT_BETWEEN_CALLS = 60.0, 1800.0
_SETUP_TIMEOUT, _ROLL_CALL_TIMEOUT = 20.0, 5.0


class Point(IntEnum):
    """Where a rank is, in the order of a training step."""

    REQUEST = 0  # It needs the others for a gather or a reduction.
    CALL_ENDED = 1  # An engine call without gradients has returned.
    LOOP_ENDED = 2  # `generate()` has returned, or the user's code has gathered parameters.
    TRAINING_CALL_ENDED = 3
    BACKWARD_BEGINS = 4  # No rank passes this or a later point while another is at a meeting.
    BACKWARD_ENDED = 5
    STEP = 6
    EXIT = 7
    MEETING = 8


_DOING = {
    Point.REQUEST: "needs",
    Point.CALL_ENDED: "has finished a call without gradients",
    Point.LOOP_ENDED: "has finished generating or gathering",
    Point.TRAINING_CALL_ENDED: "has finished a forward",
    Point.BACKWARD_BEGINS: "is about to start a backward",
    Point.BACKWARD_ENDED: "has finished a backward",
    Point.STEP: "is about to take an optimizer step",
    Point.EXIT: "has come to the end of its program",
    Point.MEETING: "waits for the others in your own",
}
_ADVICE = (
    "Every rank has to run the same backwards, optimizer steps and collectives of its own. If one failed alone, resume "
    "from the last checkpoint. If a rank is only slow, raise the limit with `zero3-ckpt run --rank-timeout` or "
    "zero3_ckpt.check_ranks(engine, timeout)."
)
# A round's message has a bit for each point, one that says "I have an engine", a field for each rank's meeting, and
# two bits for each weight: gather it, and reduce it.
_HAS_ENGINE, _HEADER, _FIELD = 1 << len(Point), len(Point) + 1, 64
_serial = itertools.count()

Member = Any  # One engine's transport. All engines share the rounds, because ranks may be in different engines.


class Exchange:
    def __init__(self, ranks: list[int]) -> None:
        self._roll_call = RollCall(f"uneven/{next(_serial)}", ranks)
        if others := self._ranks_that_disagree("setup", True, _SETUP_TIMEOUT):
            raise RankMismatchError(
                f"{UNEVEN_RANKS}=1 is set on rank {self._roll_call.rank}, but rank {others} "
                "runs without it or without the patch. Set it on every rank."
            )
        self._ranks, self._index = set(ranks), ranks.index(self._roll_call.rank)
        self._first_slot = _HEADER + _FIELD * len(ranks)
        self._timeout_changes = itertools.count()
        self._timeout_within_a_call, self._timeout_between_calls = TIMEOUT_WITHIN_A_CALL, TIMEOUT_BETWEEN_CALLS
        self._slots: list[tuple[Member, Weight] | None] = []
        self._slots_of: dict[Member, dict[Weight, int]] = {}
        self._is_between_calls, self._is_in_lockstep = True, False
        self._thread = threading.local()  # A background thread's collectives keep no rank from serving.
        self._listening: ExitStack | None = None
        self.failure: str | None = None
        self._links = Links(self._roll_call, _SETUP_TIMEOUT)

    def set_timeout(self, seconds: float) -> None:
        """Replaces both limits. Every rank has to call this, with the same value."""
        topic = f"timeout/{next(self._timeout_changes)}"
        if others := self._ranks_that_disagree(topic, seconds, max(seconds, _SETUP_TIMEOUT)):
            raise RankMismatchError(
                f"Rank {others} has not set a rank timeout of {seconds:g} s. Set the same on every rank."
            )
        self._timeout_within_a_call = self._timeout_between_calls = seconds

    def _ranks_that_disagree(self, topic: str, value: object, timeout: float) -> str:
        """Names the ranks that post another value, or none in time. The result is empty if all agree."""
        values = self._roll_call.take(topic, value, timeout)
        others = [str(rank) for rank in self._roll_call.ranks if values.get(rank) != value]
        if others:
            self._roll_call.say_goodbye(list(values))
        return ", ".join(others)

    def join(self, member: Member, weights: list[Weight]) -> Callable[[], None]:
        """Returns a function for leaving. Slots are never reused, because ranks may leave at different times."""
        first = len(self._slots)
        self._slots += [(member, weight) for weight in weights]
        self._slots_of[member] = {weight: first + offset for offset, weight in enumerate(weights)}
        self._thread.takes_part = True
        if self._listening is None:  # It ends in the first round in which no rank has an engine.
            self._listening = ExitStack()
            meetings.listen(self._listening, self._meet)
            self._listening.callback(atexit.unregister, atexit.register(self._serve_at_exit, os.getpid()))

        def leave() -> None:
            for slot in self._slots_of.pop(member).values():
                self._slots[slot] = None

        return leave

    def request(self, member: Member, gather: list[Weight], reduce: list[Weight]) -> None:
        slots = self._slots_of[member]
        bits = sum({1 << slots[w] for w in gather}) | sum({1 << slots[w] for w in reduce}) << len(self._slots)
        self._round(Point.REQUEST, bits << self._first_slot, [weight.name for weight in (gather or reduce)[:3]])

    def serve_until(self, point: Point) -> None:
        while not self._round(point):
            pass

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        """Inside this, all ranks are known to issue the same collectives, so those need no meeting."""
        before, self._is_in_lockstep = self._is_in_lockstep, True
        try:
            yield
        finally:
            self._is_in_lockstep = before

    def _meet(self, group: int, ranks: list[int], collective: str) -> None:
        if self._is_in_lockstep or not hasattr(self._thread, "takes_part"):
            return
        if (size := len(self._ranks.intersection(ranks))) > 1:
            field = (group << _FIELD // 2 | size) << _HEADER + _FIELD * self._index
            while self._listening is not None and not self._round(Point.MEETING, field, [collective]):
                pass

    def _serve_at_exit(self, process: int) -> None:
        """The others may have more batches to evaluate. A rank that has crashed should not keep the job alive."""
        if os.getpid() == process and self._slots_of and dist.is_initialized() and not hasattr(sys, "last_value"):
            with suppress(RuntimeError):
                self.serve_until(Point.EXIT)

    def _round(self, point: Point, bits: int = 0, details: Sequence[str] = ()) -> bool:
        """Returns whether this rank may go on."""
        if self.failure is not None:
            raise RankMismatchError(self.failure)
        self._thread.takes_part = True
        bits |= 1 << point | _HAS_ENGINE * bool(self._slots_of)
        timeout = self._timeout_between_calls if self._is_between_calls else self._timeout_within_a_call
        try:
            union = self._links.bitwise_or(bits, (self._first_slot + 2 * len(self._slots)) // 8 + 1, timeout)
        except OSError:
            if not self._slots_of or point is Point.EXIT:
                self._stop("The other ranks have ended.")
                return True
            self._fail(point, details, "Some ranks have stopped taking part")
        if not union & _HAS_ENGINE:
            self._stop(None)
            return True
        earliest, *later = [other for other in Point if union >> other & 1]
        if earliest is Point.REQUEST:
            self._serve(union >> self._first_slot, point)
        elif Point.MEETING in (earliest, *later):
            fields = [union >> _HEADER + _FIELD * index & (1 << _FIELD) - 1 for index in range(len(self._ranks))]
            counts = Counter(field for field in fields if field)
            if complete := [field for field, count in counts.items() if count == field % (1 << _FIELD // 2)]:
                return fields[self._index] in complete
            if earliest >= Point.BACKWARD_BEGINS:
                self._fail(point, details, "Some ranks wait in a collective that the others will not come to")
        elif earliest >= Point.BACKWARD_BEGINS and later and later[-1] >= Point.STEP:
            self._fail(point, details, "Some ranks have skipped a backward or an optimizer step")
        if earliest in (Point.CALL_ENDED, Point.TRAINING_CALL_ENDED):
            with self.lockstep():
                for member in list(self._slots_of):
                    member.call_ended(is_training=earliest is Point.TRAINING_CALL_ENDED)
        self._is_between_calls = earliest not in (Point.REQUEST, Point.BACKWARD_BEGINS)
        return point is earliest

    def _serve(self, bits: int, point: Point) -> None:
        requests: dict[Member, tuple[list[Weight], list[Weight]]] = {}
        for bit in _set_bits(bits):
            if (slot := self._slots[bit % len(self._slots)]) is None:
                self._fail(point, [], "Some ranks use an engine that others have destroyed")
            requests.setdefault(slot[0], ([], []))[bit // len(self._slots)].append(slot[1])
        try:
            with self.lockstep():
                for member, (to_gather, to_reduce) in requests.items():
                    member.serve(to_gather, to_reduce)
        except BaseException as error:
            self._stop(f"This rank failed in a collective that the others have begun ({error!r}). {_ADVICE}")
            raise

    def _stop(self, failure: str | None) -> None:
        self.failure, self._is_between_calls = failure, True
        if failure is not None:
            self._links.close()
        if self._listening is not None:
            self._listening.close()
            self._listening = None

    def _fail(self, point: Point, details: Sequence[str], cause: str) -> NoReturn:
        note = f"{_DOING[point]} {', '.join(details)}".strip()
        try:
            notes = self._roll_call.take("failure", note, _ROLL_CALL_TIMEOUT)
            self._roll_call.say_goodbye(list(notes))
        except dist.DistError:
            notes = {0: "has exited, or cannot be reached", self._roll_call.rank: note}
        absent = "does not answer: it has died, is slow, or cannot be reached"
        lines = [f"  rank {rank} {notes.get(rank, absent)}" for rank in self._roll_call.ranks]
        self._stop("\n".join([f"{cause}. No weight has changed since the last step.", *lines, _ADVICE]))
        raise RankMismatchError(self.failure)


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
