"""Notices ranks that have parted, in a job without the option for uneven ranks.

A rank that is stuck in a collective can say nothing, so a thread speaks for it, through the rendezvous store. The
thread wakes every few seconds, and does nothing unless its rank has started no collective since.

It has two jobs. After a long wait it says what this rank is waiting for. And it answers a rank whose forward or
backward raised, which asks before its next collective whether that is the one that the others are in.
"""

import atexit
import json
import sys
import threading
import time
from contextlib import ExitStack, suppress

import torch.distributed as dist

from zero3_ckpt._core.ranks.log import Collective, CollectiveLog
from zero3_ckpt._core.ranks.roll_call import RollCall
from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError, abbreviate
from zero3_ckpt._patching.patches import Shared

INTERVAL = 2.0  # In seconds, as is the next.
LONG_WAIT = 60.0
_MOST_RANKS_LISTED = 8
_DOING = {
    Collective.ALL_GATHER: "an all-gather of {}",
    Collective.REDUCE: "a reduction of the gradient of {}",
    Collective.DISCARD: "the discarding of gradients",
    Collective.NORM: "the norm of the gradients, in clip_grad_norm_",
    Collective.STEP: "the check before an optimizer step",
    Collective.CALL_CHECK: "the check after a call of the model",
    Collective.CACHE_CHECK: "the check of the kept weights at the start of a call",
}


class Watchdog:
    """Owns the thread that speaks for this rank. A `CommContext` has one, which runs while an engine is on it."""

    def __init__(self, ranks: tuple[int, ...], log: CollectiveLog) -> None:
        self._ranks = ranks
        self._log = log
        self.thread = Shared(self._start)
        self.is_running = False
        self.is_in_doubt = False  # A forward or backward has raised, and may have done so on this rank alone.
        self.while_in_doubt = ExitStack()  # This is closed before the next collective that follows such a failure.
        self._verdict: str | None = None
        self._answered_up_to = 0
        self._has_spoken = False

    def note_failure(self) -> None:
        """This only takes a note, because the program may well end here."""
        self.is_in_doubt = self.is_running

    def explain(self, error: BaseException) -> None:
        """A rank that was stuck gets a broken connection when the one that failed has exited. This says why."""
        if self._verdict is not None and not isinstance(error, RankMismatchError):
            raise RankMismatchError(self._verdict) from error

    def ask_other_ranks(self) -> None:
        """Raises unless their next collective is this rank's. If some rank gives no answer in time, it goes ahead."""
        self.while_in_doubt.close()
        position = self._log.length
        own_hash = self._log.hash
        deadline = time.monotonic() + LONG_WAIT
        with suppress(dist.DistError):
            roll_call = self._roll_call()
            roll_call.post(position, own_hash)
            roll_call.store.append("questions", json.dumps([position, own_hash, roll_call.rank]) + "\n")
            hashes = roll_call.read(position)
            while self._verdict is None and len(hashes) < len(self._ranks) and time.monotonic() < deadline:
                time.sleep(0.05)
                hashes = roll_call.read(position)
            others = [rank for rank, theirs in hashes.items() if theirs != own_hash]
            if others:
                self._verdict = _verdict(roll_call.rank, others)
        if self._verdict is not None:
            raise RankMismatchError(self._verdict)
        self.is_in_doubt = False

    def _roll_call(self) -> RollCall:
        """It is made anew each time, because the program may replace its process group."""
        return RollCall(f"watchdog/{hash(self._ranks)}", list(self._ranks))

    def _start(self, undo: ExitStack) -> None:
        stopping = threading.Event()
        thread = threading.Thread(target=self._run, args=(stopping,), name="zero3_ckpt watchdog", daemon=True)

        def stop() -> None:
            stopping.set()
            thread.join(INTERVAL)
            self.while_in_doubt.close()
            self.is_running = False
            self.is_in_doubt = False
            self._verdict = None

        self.is_running = True
        self._answered_up_to = self._log.length
        self._has_spoken = False
        thread.start()
        atexit.register(stop)
        undo.callback(atexit.unregister, stop)
        undo.callback(stop)

    def _run(self, stopping: threading.Event) -> None:
        length = -1
        idle_wakes = 0
        while not stopping.wait(INTERVAL):
            idle_wakes = idle_wakes + 1 if length == self._log.length else 0
            length = self._log.length
            with suppress(RuntimeError, ValueError):  # The store or the process group may be gone.
                if idle_wakes:
                    self._answer_questions()
                if idle_wakes == LONG_WAIT // INTERVAL:
                    self._post_position()
                elif idle_wakes == LONG_WAIT // INTERVAL + 2:
                    self._speak_if_ahead()
        with suppress(RuntimeError, ValueError):
            self._post_position()  # A rank that goes on alone after this one's end is not waiting for it.

    def _post_position(self) -> None:
        self._roll_call().post("position", [self._log.length, self._log.hash])

    def _answer_questions(self) -> None:
        roll_call = self._roll_call()
        if not roll_call.store.check(["questions"]):
            return
        for position, theirs, rank in sorted(map(json.loads, roll_call.store.get("questions").splitlines())):
            if self._answered_up_to < position <= self._log.length and rank != roll_call.rank:
                self._answered_up_to = position
                ours = next((entry.hash for entry in list(self._log.recent) if entry.position == position), theirs)
                if ours != theirs and self._verdict is None:
                    self._verdict = _verdict(rank, [roll_call.rank])
                    print(f"zero3_ckpt: {self._verdict}", file=sys.stderr, flush=True)
                roll_call.post(position, ours)

    def _speak_if_ahead(self) -> None:
        log = self._log
        positions = self._roll_call().read("position")
        behind = []
        for rank in self._ranks:
            length, their_hash = positions.get(rank, (0, 0))
            if length < log.length or (length == log.length and their_hash != log.hash):
                behind.append(rank)
        if behind and log.recent and not self._has_spoken:
            self._has_spoken = True
            latest = log.recent[-1]
            print(
                f"zero3_ckpt: rank {dist.get_rank()} has waited {LONG_WAIT:g} s for rank "
                f"{abbreviate(behind, _MOST_RANKS_LISTED)}. Its latest collective is "
                f"{_DOING[latest.collective].format(latest.weight_name)}, which they have not started. Unless they are "
                f"only slow, ranks have taken different branches. {UNEVEN_RANKS_REMEDY}",
                file=sys.stderr,
                flush=True,
            )


def _verdict(failed: int, others: list[int]) -> str:
    return (
        f"A forward or backward raised on rank {failed} while rank {abbreviate(others, _MOST_RANKS_LISTED)} went on, "
        "so their collectives no longer match. No weight has changed since the last step. Resume from the last "
        "checkpoint."
    )
