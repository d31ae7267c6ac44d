"""The protocol by which ranks that call different modules still issue the same collectives.

[Note: uneven ranks]
Before a rank gathers or reduces, it says so in a *round*: one small all-reduce on the host, in which every rank
takes part. All ranks then carry out the union of the requests, in the order of the weights' indices. A rank that
needs nothing more would leave the others waiting. So before it returns to the user's code it stops at a `Point`,
and serves requests until every rank has come to that point or a later one.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from enum import IntEnum
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist

from zero3_ckpt._comm.roll_call import RollCall
from zero3_ckpt._errors import RankMismatchError
from zero3_ckpt._switches import UNEVEN_RANKS
from zero3_ckpt._weights import Weight

# In seconds. Between engine calls, one rank may rightly be busy for long, as when it saves or loads data.
TIMEOUT_WITHIN_A_CALL, TIMEOUT_BETWEEN_CALLS = 60.0, 600.0
_SETUP_TIMEOUT, _ROLL_CALL_TIMEOUT = 20.0, 5.0


class Point(IntEnum):
    """Where a rank is, in the order of a training step. The ranks at the earliest point go on."""

    REQUEST = 0  # It needs the others for a gather or a reduction.
    CALL_ENDED = 1  # An engine call without gradients has returned.
    LOOP_ENDED = 2  # `generate()` has returned, or the user's code has gathered parameters.
    TRAINING_CALL_ENDED = 3
    BACKWARD_BEGINS = 4
    BACKWARD_ENDED = 5
    STEP = 6


_DOING = {
    Point.REQUEST: "needs",
    Point.CALL_ENDED: "has finished a call without gradients",
    Point.LOOP_ENDED: "has finished generating or gathering",
    Point.TRAINING_CALL_ENDED: "has finished a forward",
    Point.BACKWARD_BEGINS: "is about to start a backward",
    Point.BACKWARD_ENDED: "has finished a backward",
    Point.STEP: "is about to take an optimizer step",
}
_ADVICE = (
    "Every rank has to run the same backwards and optimizer steps. A collective of your own must not come inside a "
    "forward that differs between ranks, nor straight after unequal numbers of engine calls. If a rank is only "
    "slow, raise the limit with `zero3-ckpt run --rank-timeout` or zero3_ckpt.check_ranks(engine, timeout)."
)
_serial = itertools.count()


class Member(Protocol):
    """One engine. All engines on a set of ranks share the rounds, because ranks may be in different engines."""

    def serve(self, gather: list[Weight], reduce: list[Weight]) -> None: ...


class Exchange:
    def __init__(self, ranks: list[int]) -> None:
        self._roll_call = RollCall(f"uneven/{next(_serial)}", ranks)
        if others := self._ranks_that_disagree("setup", True, _SETUP_TIMEOUT):
            raise RankMismatchError(
                f"{UNEVEN_RANKS}=1 is set on rank {self._roll_call.rank}, but rank {others} "
                "runs without it or without the patch. Set it on every rank."
            )
        self._timeout_changes = itertools.count()
        self._groups: dict[timedelta, Any] = {}
        self._group_within_a_call = self._group_with(TIMEOUT_WITHIN_A_CALL)
        self._group_between_calls = self._group_with(TIMEOUT_BETWEEN_CALLS)
        # Each weight has a bit for gathering and one for reducing.
        self._slots: list[tuple[Member, Weight] | None] = []
        self._slots_of: dict[Member, dict[Weight, int]] = {}
        self._is_between_calls = True
        self.failure: str | None = None

    def set_timeout(self, seconds: float) -> None:
        """Replaces both limits. Every rank has to call this, with the same value."""
        topic = f"timeout/{next(self._timeout_changes)}"
        if others := self._ranks_that_disagree(topic, seconds, max(seconds, _SETUP_TIMEOUT)):
            raise RankMismatchError(
                f"Rank {others} has not set a rank timeout of {seconds:g} s. Set the same on every rank."
            )
        self._group_within_a_call = self._group_between_calls = self._group_with(seconds)

    def _ranks_that_disagree(self, topic: str, value: object, timeout: float) -> str:
        """Names the ranks that post another value, or none in time. The result is empty if all agree."""
        values = self._roll_call.take(topic, value, timeout)
        others = [str(rank) for rank in self._roll_call.ranks if values.get(rank) != value]
        if others:
            self._roll_call.say_goodbye(list(values))
        return ", ".join(others)

    def _group_with(self, seconds: float) -> Any:
        """Returns the gloo group with this timeout. Older torch ignores the timeout of a single gloo collective.

        Groups of their own on the host keep the rounds from waiting for the GPU, or mixing with other collectives.
        """
        timeout, roll_call = timedelta(seconds=seconds), self._roll_call
        if timeout not in self._groups:
            store, rank = dist.PrefixStore(f"group/{timeout}", roll_call.store), roll_call.ranks.index(roll_call.rank)
            self._groups[timeout] = dist.ProcessGroupGloo(store, rank, len(roll_call.ranks), timeout)
        return self._groups[timeout]

    def join(self, member: Member, weights: list[Weight]) -> Callable[[], None]:
        """Returns a function for leaving. Slots are never reused, because ranks may leave at different times."""
        first = len(self._slots)
        self._slots += [(member, weight) for weight in weights]
        self._slots_of[member] = {weight: first + offset for offset, weight in enumerate(weights)}

        def leave() -> None:
            for slot in self._slots_of.pop(member).values():
                self._slots[slot] = None

        return leave

    def request(self, member: Member, gather: list[Weight], reduce: list[Weight]) -> None:
        slots = self._slots_of[member]
        bits = sum({1 << slots[w] for w in gather}) | sum({1 << slots[w] for w in reduce}) << len(self._slots)
        self._round(Point.REQUEST, bits, [*gather, *reduce])

    def serve_until(self, point: Point) -> None:
        while (earliest := self._round(point)) < point:
            pass
        assert earliest is point

    def _round(self, point: Point, bits: int = 0, weights: Sequence[Weight] = ()) -> Point:
        """Returns the earliest point that any rank is at."""
        if self.failure is not None:
            raise RankMismatchError(self.failure)
        count, header = len(self._slots), len(Point)
        mine = 1 << point | bits << header
        try:
            union = self._bitwise_or(mine, header + 2 * count)
        except RuntimeError:
            self._fail(point, weights, "Some ranks have stopped taking part")
        points = [other for other in Point if union >> other & 1]
        if Point.STEP in points and points[0] in (Point.BACKWARD_BEGINS, Point.BACKWARD_ENDED):
            self._fail(point, [], "Some ranks have skipped a backward or an optimizer step")
        self._is_between_calls = points[0] not in (Point.REQUEST, Point.BACKWARD_BEGINS)
        requests: dict[Member, tuple[list[Weight], list[Weight]]] = {}
        for bit in _set_bits(union >> header):
            slot = self._slots[bit % count]
            if slot is None:
                self._fail(point, [], "Some ranks use an engine that others have destroyed")
            requests.setdefault(slot[0], ([], []))[bit // count].append(slot[1])
        for member, (to_gather, to_reduce) in requests.items():
            member.serve(to_gather, to_reduce)
        return points[0]

    def _bitwise_or(self, bits: int, count: int) -> int:
        message = bytearray(bits.to_bytes(count // 8 + 1, "little"))
        group = self._group_between_calls if self._is_between_calls else self._group_within_a_call
        group.allreduce([torch.frombuffer(message, dtype=torch.uint8)], dist.ReduceOp.BOR).wait()
        return int.from_bytes(message, "little")

    def _fail(self, point: Point, weights: Sequence[Weight], cause: str) -> NoReturn:
        note = f"{_DOING[point]} {', '.join(weight.name for weight in weights[:3])}".strip()
        try:
            notes = self._roll_call.take("failure", note, _ROLL_CALL_TIMEOUT)
            self._roll_call.say_goodbye(list(notes))
        except dist.DistError:
            notes = {self._roll_call.rank: note, 0: "has exited"}
        absent = "does not answer: it has died, is slow, or waits in a collective of your own"
        lines = [f"  rank {rank} {notes.get(rank, absent)}" for rank in self._roll_call.ranks]
        self.failure = "\n".join([f"{cause}. No weight has changed since the last step.", *lines, _ADVICE])
        raise RankMismatchError(self.failure)


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
