"""Decides when a meeting is hopeless, and whether a read should wait for one. Nothing here sends or waits.

[Note: meetings]
In a meeting, ranks find out whether all of them are about to do the same thing, with no collective that could hang.
The hub alone decides how it ends, so either all ranks have met or none has.

A rank that is absent may only be slow. So the hub gives up early only on what it sees: a rank has gone past this point,
has ended, or waits for something else that needs all ranks.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

Position = list[int]  # See `Progress.position`.


class Kind(IntEnum):
    """Of two meetings that wait for each other's ranks, the one whose kind comes first gives way."""

    EXCHANGE = 0  # Ranks tell each other something, on any thread. It stands in no other meeting's way.
    READ = 1  # A rank can read alone, and may go on to any other meeting afterwards.
    OPTIONAL = 2  # A rank has a way to go on alone.
    REQUIRED = 3  # A rank that is alone raises.
    END = 4  # A rank has finished, and stays only to serve the others.


# A collective that the waiting ranks have left may still be running on the others. It counts as waiting for them only
# after this many seconds.
BLOCKED_AFTER = {Kind.READ: 0.0, Kind.OPTIONAL: 2.0, Kind.REQUIRED: 10.0, Kind.END: 2.0}
# A driver may stop its workers one by one, so a finished rank leaves once the others have been idle for this long.
IDLE_AFTER = 10.0
SILENT_WAIT = 30.0  # A rank that has waited this long says what for.
_WAKING_TIME = 0.25  # Ranks that have waited in a barrier need a moment to leave it.
MOST_PATIENCE = 30  # This many times the usual wait of a read.
REFUSED_AFTER = 1.0  # Signals reach the ranks at slightly different points, and each handler may then save.


class Presence(NamedTuple):
    """The note of a rank in any meeting but an exchange."""

    default_collectives: int  # See `Progress.seconds_blocked`.
    process: str
    has_a_group: bool = True  # It has not destroyed its process group.


class Whereabouts(NamedTuple):
    """What a rank that is absent says of itself."""

    position: Position
    latest_call: list[Any] | None = None  # See `Progress`.
    seconds_blocked: float | None = None  # How long it has been seen inside one collective of all ranks.
    has_weights: bool = True
    awaited_processes: Sequence[str] = ()  # The children that it is joining.
    seconds_idle: float = 0.0  # See `Ending.seconds_idle`.


class Outcome(NamedTuple):
    """How a meeting has ended."""

    obstacle: str | None = None  # This is None if all ranks came.
    has_lost_contact: bool = False  # So it is not known whether the others were going to come.
    has_timed_out: bool = False
    others_call: bool = False  # They have begun a call of a model here, without asking.
    notes: Sequence[tuple[Any, list[int]]] = ()  # Each different note of an exchange, with its ranks.

    def has_met(self) -> bool:
        return self.obstacle is None


@dataclass(eq=False)
class Meeting:
    """The ranks that wait for one thing."""

    kind: Kind
    topic: str  # It completes the sentence "This rank is about to ...".
    position: Position
    opened_at: float
    deadline: float = float("inf")
    notes: dict[int, Any] = field(default_factory=dict)  # By the ranks that are present.

    def priority(self) -> tuple[Kind, int, float]:
        return self.kind, len(self.notes), -self.opened_at


def find_obstacle(
    meeting: Meeting,
    absent: Mapping[int, Whereabouts | None],
    lost: Collection[int],
    others: Iterable[Meeting],
    now: float,
) -> Outcome | None:
    """Returns None if the meeting is to go on waiting. `absent` has None for a rank that has not answered."""
    if now >= meeting.deadline:
        return Outcome(f"rank {min(absent)} has not come within {now - meeting.opened_at:.0f} s", has_timed_out=True)
    if meeting.kind is Kind.EXCHANGE:
        # Those that can still come are waited for, so that each of them learns what all the others have said.
        finished = [rank for other in others if other.kind is Kind.END for rank in other.notes]
        return None if absent.keys() - {*lost, *finished} else Outcome(f"rank {min(absent)} has ended")
    if gone := absent.keys() & set(lost):
        return Outcome(f"rank {min(gone)} has exited or cannot be reached", has_lost_contact=True)
    age = now - meeting.opened_at
    if meeting.kind is Kind.REQUIRED and age < REFUSED_AFTER:
        return None
    return _gone_past(meeting, absent) or _waiting_elsewhere(meeting, absent, others) or _idle(meeting, absent, age)


def _gone_past(meeting: Meeting, absent: Mapping[int, Whereabouts | None]) -> Outcome | None:
    for rank, found in absent.items():
        # A call may wait for this rank in the program's own code, before it has moved the position.
        if found is not None and found.latest_call == [meeting.topic, meeting.position]:
            return Outcome(f"rank {rank} has begun that call", others_call=True)
        if found is not None and found.position > meeting.position:
            return Outcome(f"rank {rank} has gone on")
    return None


def _waiting_elsewhere(meeting: Meeting, absent: Collection[int], others: Iterable[Meeting]) -> Outcome | None:
    for other in others:
        is_here_or_further = other.kind is Kind.END or other.position >= meeting.position
        ranks = [rank for rank in other.notes if rank in absent]
        if ranks and is_here_or_further and other.priority() > meeting.priority():
            return Outcome(f"rank {ranks[0]} is about to {other.topic}")
    return None


def _idle(meeting: Meeting, absent: Mapping[int, Whereabouts | None], age: float) -> Outcome | None:
    """All absent ranks are needed for this, since some of them may be waiting for one that is slow."""
    answers = [found for found in absent.values() if found is not None]
    if len(answers) < len(absent):
        return None
    if meeting.kind is Kind.END and not any(found.has_weights for found in answers):
        return Outcome("no rank has a weight left to read")
    if age >= min(BLOCKED_AFTER[meeting.kind], _WAKING_TIME) and all(_waits_for(meeting, found) for found in answers):
        return Outcome(f"rank {min(absent)} waits in a collective, or for this process to end")
    return None


def _waits_for(meeting: Meeting, found: Whereabouts) -> bool:
    if meeting.kind is Kind.END and found.seconds_idle >= IDLE_AFTER:
        return True
    if found.awaited_processes:
        return any(Presence(*note).process in found.awaited_processes for note in meeting.notes.values())
    return found.seconds_blocked is not None and found.seconds_blocked >= BLOCKED_AFTER[meeting.kind]


class Readers:
    """Decides whether a read waits for the other ranks to want the same weight, which makes it an all-gather.

    A rank that saves or logs alone waits once, and again only after all others have been seen reading.
    """

    def __init__(self, ranks: Collection[int]) -> None:
        self._ranks = ranks
        self._reads = 0
        self._latest_read: dict[int, int] = {}  # This and the next have a count of `_reads` for each rank.
        self._left_alone_at: dict[int, int] = {}
        self._position: Position = []
        self._first_read_at_position = 0
        self._lone_reads: dict[Hashable, Counter[int]] = defaultdict(Counter)  # Those at `_position`.

    def patience(self, rank: int, read: Hashable, position: Position) -> int:
        """How many times the usual time this read may wait. Call it once for each."""
        patience = 1
        self._reads += 1
        self._latest_read[rank] = self._reads
        if position > self._position:
            self._position = position
            self._first_read_at_position = self._reads
            self._lone_reads.clear()
        if rank in self._left_alone_at:
            if any(self._latest_read.get(other, 0) <= self._left_alone_at[rank] for other in self._ranks):
                return 0
            del self._left_alone_at[rank]
            if min(self._latest_read.values()) >= self._first_read_at_position:
                patience = MOST_PATIENCE  # The others are behind in the same loop, and reading alone slows them.
        # A rank that is ahead has already made this read alone.
        counts = self._lone_reads.get(read, Counter())
        return patience if max(counts.values(), default=0) <= counts[rank] else 0

    def note_lone_read(self, rank: int, read: Hashable, has_waited: bool) -> None:
        self._lone_reads[read][rank] += 1
        if has_waited:
            self._left_alone_at[rank] = self._reads


def group_alike(values: Mapping[int, Any]) -> list[tuple[Any, list[int]]]:
    """Each different value with its ranks. Most ranks agree, so this is far shorter than a value for each."""
    groups: dict[str, tuple[Any, list[int]]] = {}
    for rank, value in sorted(values.items()):
        groups.setdefault(repr(value), (value, []))[1].append(rank)
    return list(groups.values())
