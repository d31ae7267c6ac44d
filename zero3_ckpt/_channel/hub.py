"""The part of the channel that only the first rank runs. It is connected to every rank."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from zero3_ckpt._channel.link import Ask, ChannelError, Link
from zero3_ckpt._channel.meetings import (
    MOST_PATIENCE,
    SILENT_WAIT,
    Kind,
    Meeting,
    Outcome,
    Position,
    Presence,
    Readers,
    Whereabouts,
    find_obstacle,
    group_alike,
)
from zero3_ckpt._errors import abbreviate

LOST = "ended"  # A survey has this answer for a rank whose connection has ended.
_FIRST_PAUSE = 0.02  # Ranks that arrive within this many seconds of each other are not asked where they are.
_SURVEY_TIMEOUT = 1.0
_Key = tuple[str, str]  # A meeting's topic, and whatever else its ranks must have in common.


class Hub:
    """Owns the open meetings. `answer` takes the questions of every rank, the first one's too."""

    def __init__(self, ranks: tuple[int, ...], ask_own_rank: Ask) -> None:
        self._ranks = ranks
        self._ask: dict[int, Ask] = {ranks[0]: ask_own_rank}
        self._lost: set[int] = set()
        self._open: dict[_Key, tuple[Meeting, asyncio.Future[Outcome], asyncio.Task[None]]] = {}
        self._failed_exchanges: dict[_Key, Outcome] = {}  # A rank that comes too late gets the same outcome.
        self._surveys: dict[str, asyncio.Task[dict[int, Any]]] = {}
        self._readers = Readers(ranks)
        self._fetching: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()  # By the shards' version.

    async def serve(self, rank: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer, rank, partial(self.answer, rank))
        self._ask[rank] = link.ask
        await link.run()
        self._lost.add(rank)

    async def answer(self, rank: int, question: str, *arguments: Any) -> Any:
        if question == "meet":
            return await self._meet(rank, *arguments)
        if question == "fetch":
            return await self._fetch(*arguments)
        return group_alike(await self._shared_survey(*arguments))

    async def survey(self, ranks: Collection[int], *question: Any) -> dict[int, Any]:
        """The answers of those ranks that give one soon."""
        tasks = {rank: asyncio.ensure_future(self._ask[rank](*question)) for rank in ranks if rank in self._ask}
        try:
            if tasks:
                await asyncio.wait(tasks.values(), timeout=_SURVEY_TIMEOUT)
            return {rank: task.result() for rank, task in tasks.items() if task.done() and not task.exception()}
        finally:
            for task in tasks.values():
                task.cancel()

    async def _shared_survey(self, *question: Any) -> dict[int, Any]:
        """All ranks may ask the same at once, and each of them is then asked only once."""
        key = repr(question)
        if key not in self._surveys:
            self._surveys[key] = asyncio.create_task(self.survey(self._ranks, *question))
            self._surveys[key].add_done_callback(lambda _: self._surveys.pop(key))
        answers = await asyncio.shield(self._surveys[key])
        return dict.fromkeys(self._lost, LOST) | answers

    async def _fetch(self, index: int | list[Any], version: int, *details: Any) -> bytearray:
        """Joins the shards of one weight at a time, however many ranks read.

        A read of a later version has a turn of its own, since it may be waiting for a rank that reads an earlier one.
        """
        async with self._fetching.setdefault(version, asyncio.Lock()):
            asked = [self._ask[rank]("shard", index, version, *details) for rank in self._ranks]
            return bytearray().join(await asyncio.gather(*asked))

    # Meetings

    async def _meet(
        self, rank: int, kind: int, topic: str, details: str, position: Position, note: Any, timeout: float
    ) -> Outcome:
        key = (topic, details)
        if key in self._failed_exchanges:
            return self._failed_exchanges[key]
        patience = self._readers.patience(rank, key, position) if kind == Kind.READ else 1
        if key not in self._open:
            meeting = Meeting(Kind(kind), topic, position, time.monotonic())
            holding = asyncio.create_task(self._hold(key, meeting))
            self._open[key] = (meeting, asyncio.get_running_loop().create_future(), holding)
        meeting, decided, _ = self._open[key]
        meeting.notes[rank] = note
        if kind == Kind.READ:
            # The more ranks wait, the more it would cost to send the weight to each of them.
            meeting.deadline = time.monotonic() + timeout * max(patience, min(len(meeting.notes), MOST_PATIENCE))
        else:
            meeting.deadline = min(meeting.deadline, time.monotonic() + timeout)
        if len(meeting.notes) == len(self._ranks):
            self._close(key, Outcome())
        elif not patience:
            self._close(key, Outcome("the others are not reading"))
        try:
            outcome = await asyncio.shield(decided)
        except asyncio.CancelledError:
            meeting.notes.pop(rank, None)
            if not (meeting.notes or decided.done()):
                self._open.pop(key)[2].cancel()
            raise
        if kind == Kind.READ and not outcome.has_met():
            self._readers.note_lone_read(rank, key, has_waited=patience > 0)
        return outcome

    def _close(self, key: _Key, outcome: Outcome) -> None:
        meeting, decided, holding = self._open.pop(key)
        holding.cancel()
        if meeting.kind is Kind.EXCHANGE:
            outcome = outcome._replace(notes=group_alike(meeting.notes))
            if not outcome.has_met():
                self._failed_exchanges[key] = outcome
        decided.set_result(outcome)

    async def _hold(self, key: _Key, meeting: Meeting) -> None:
        """Looks for an obstacle at growing intervals, until `_close` cancels it."""
        pause = _FIRST_PAUSE
        is_silent = meeting.kind is not Kind.EXCHANGE
        while True:
            await asyncio.sleep(pause)
            answers = {}
            if meeting.kind is not Kind.EXCHANGE:
                present = [Presence(*note) for note in meeting.notes.values()]
                collectives = max(rank.default_collectives for rank in present)
                any_has_a_group = any(rank.has_a_group for rank in present)
                answers = await self.survey(self._absent(meeting), "whereabouts", collectives, any_has_a_group)
            absent = {rank: Whereabouts(*answers[rank]) if rank in answers else None for rank in self._absent(meeting)}
            others = [other for other, _, _ in self._open.values() if other is not meeting]
            if (outcome := find_obstacle(meeting, absent, self._lost, others, time.monotonic())) is not None:
                self._close(key, outcome)
                return
            if is_silent and time.monotonic() - meeting.opened_at > SILENT_WAIT:
                is_silent = False
                with suppress(ChannelError):
                    await self._ask[min(meeting.notes)]("say", _describe_wait(meeting, list(absent)))
            # The hub asks at most 500 questions a second for a meeting that lasts.
            pause = min(1.5 * pause, max(0.25, len(absent) / 500))

    def _absent(self, meeting: Meeting) -> list[int]:
        return [rank for rank in self._ranks if rank not in meeting.notes]


def _describe_wait(meeting: Meeting, absent: list[int]) -> str:
    if meeting.kind is Kind.END:
        return f"rank {min(meeting.notes)} has finished, and stays while rank {abbreviate(absent)} may read its shards."
    return (
        f"rank {min(meeting.notes)} is about to {meeting.topic}, and has waited {SILENT_WAIT:g} s for rank "
        f"{abbreviate(absent)}. Unless they are only slow, make that call on every rank."
    )
