"""Notices ranks that have parted, by comparing their logs of collectives.

A rank whose forward or backward has raised asks, before its next collective, whether that is the one that the others
are in. And when the first rank has started no collective for long, the hub looks for ranks that wait for others.
"""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from zero3_ckpt._channel.hub import LOST, Hub
from zero3_ckpt._channel.link import ChannelError
from zero3_ckpt._core.ranks.log import Collective, CollectiveLog
from zero3_ckpt._core.ranks.rank_check import FailureWatch
from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError, abbreviate

LONG_WAIT = 60.0  # In seconds.
_STANDSTILL = 3.0  # A collective that this rank has left ends on the others within this many seconds.
_MOST_RANKS_LISTED = 8
_DOING = {
    Collective.ALL_GATHER: "an all-gather of {}",
    Collective.REDUCE: "a reduction of the gradient of {}",
    Collective.DISCARD: "the discarding of gradients",
    Collective.CLIP: "the clipping of gradients",
    Collective.STEP: "the check before an optimizer step",
    Collective.CALL_CHECK: "the check after a call of the model",
    Collective.CACHE_CHECK: "the check of the kept weights at the start of a call",
    Collective.BACKWARD_CACHE_CHECK: "the check of the kept weights at the start of a backward",
    Collective.AGREEMENT: "an agreement during a step, a write, a save or a load",
}
# A rank that has no entry at a position says why.
_COMING, _WAITING, _FAILED = "coming", "waiting", "failed"


class Watchdog(FailureWatch):
    """One rank's questions about the others' logs, and its answers about its own."""

    def __init__(self, rank: int, log: CollectiveLog, survey: Callable[..., dict[int, Any]], size: int) -> None:
        self._rank = rank
        self._log = log
        self._survey = survey
        self._size = size
        self.has_finished = False

    def note_failure(self) -> None:
        self.is_in_doubt = True

    def others_go_on_to(self, collective: Collective) -> bool:
        if isinstance(sys.exc_info()[1], SystemExit | KeyboardInterrupt):
            return False
        expected = self._log.hash_after(collective, ())
        last_progress = time.monotonic()
        for answers in self._answers_about(self._log.length + 1):
            hashes = [answer for answer in answers.values() if isinstance(answer, int)]
            if hashes or self._are_complete(answers, awaited=[_COMING, _WAITING]):
                return expected in hashes
            if not self._are_complete(answers, awaited=[_COMING]):
                last_progress = time.monotonic()
            elif time.monotonic() - last_progress > _STANDSTILL:
                break  # They wait for this rank in a collective of the forward's own.
        return False

    def ask_other_ranks(self) -> None:
        for answers in self._answers_about(self._log.length):
            others = [rank for rank, answer in answers.items() if isinstance(answer, int) and answer != self._log.hash]
            if others:
                verdict = (
                    f"A forward or backward raised on rank {self._rank} while rank "
                    f"{abbreviate(others, _MOST_RANKS_LISTED)} went on, so their collectives no longer match. No "
                    "weight has changed since the last step. Resume from the last checkpoint."
                )
                with suppress(ChannelError):
                    self._survey("explain", self._rank, verdict)
                raise RankMismatchError(verdict)
            if self._are_complete(answers, awaited=[_COMING, _WAITING, _FAILED]):
                break
        self.is_in_doubt = False

    def hash_at(self, position: int, *, is_waiting: bool) -> int | str:
        """Answers another rank, on the channel's thread."""
        for entry in list(self._log.recent):
            if entry.position == position:
                return entry.hash
        if self.has_finished or self._log.length >= position:
            return LOST
        if self.is_in_doubt:
            return _FAILED
        return _WAITING if is_waiting else _COMING

    def _answers_about(self, position: int) -> Iterator[dict[int, Any]]:
        """If some rank gives no answer in time, this one goes ahead."""
        deadline = time.monotonic() + LONG_WAIT
        while time.monotonic() < deadline:
            try:
                answers = self._survey("hash", position)
            except ChannelError:
                return
            yield answers
            time.sleep(0.02 + self._size / 1000)

    def _are_complete(self, answers: dict[int, Any], awaited: list[str]) -> bool:
        return len(answers) == self._size and not any(answer in awaited for answer in answers.values())

    def latest_entry(self) -> tuple[int, int, str]:
        log = self._log
        latest = list(log.recent)[-1:]
        return log.length, log.hash, _DOING[latest[0].collective].format(latest[0].weight_name) if latest else ""


async def explain_long_waits(hub: Hub, ranks: tuple[int, ...], log: CollectiveLog) -> None:
    """Has a rank say what it waits for, once for each wait. The first rank is held up by any such wait too."""
    own_length = -1
    earlier: dict[int, Any] = {}
    explained = None
    while True:
        await asyncio.sleep(LONG_WAIT / 2)
        entries = await hub.survey(ranks, "latest entry") if log.length == own_length else {}
        own_length = log.length
        if entries and entries == earlier != explained:
            explained = entries
            if (found := describe_long_wait(entries)) is not None:
                await hub.survey([found[0]], "say", found[1])
        earlier = entries


def describe_long_wait(entries: dict[int, Any]) -> tuple[int, str] | None:
    """The rank that is furthest and what it should say, unless all have the same latest entry."""
    ahead = max(entries, key=lambda rank: entries[rank][0])
    length, own_hash, doing = entries[ahead]
    behind = [rank for rank, entry in entries.items() if (entry[0], entry[1]) != (length, own_hash)]
    if not (behind and doing):
        return None
    return ahead, (
        f"rank {ahead} has waited {LONG_WAIT:g} s for rank {abbreviate(behind, _MOST_RANKS_LISTED)}. Its latest "
        f"collective is {doing}, which they have not started. Unless they are only slow, ranks have taken different "
        f"branches. {UNEVEN_RANKS_REMEDY}"
    )
