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
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch.distributed as dist

from zero3_ckpt._comm import meetings
from zero3_ckpt._comm.digest import Collective, Digest
from zero3_ckpt._comm.roll_call import RollCall
from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError
from zero3_ckpt._wrapping import Shared

INTERVAL, LONG_WAIT = 2.0, 60.0  # In seconds.
_DOING = {
    Collective.ALL_GATHER: "an all-gather of {}",
    Collective.REDUCE: "a reduction of the gradient of {}",
    Collective.DISCARD: "the discarding of gradients",
    Collective.STEP: "the check before an optimizer step",
    Collective.CALL_CHECK: "the check after a call of the model",
    Collective.CACHE_CHECK: "the check that {} and other kept weights are up to date",
}
_lookouts: dict[tuple[int, ...], "Lookout"] = {}


def join(undo: ExitStack, digest: Digest) -> "Lookout | None":
    """All engines on a set of ranks share one. Torch's fake backend has no other ranks to ask."""
    if len(digest.ranks) == 1 or dist.get_backend(digest.group) == "fake":
        return None
    if digest.ranks not in _lookouts:
        _lookouts[digest.ranks] = Lookout(digest)
    _lookouts[digest.ranks].thread.share(undo)
    return _lookouts[digest.ranks]


class Lookout:
    def __init__(self, digest: Digest) -> None:
        self._ledger, self._ranks = digest.ledger, digest.ranks
        self.thread = Shared(self._start)
        self.verdict: str | None = None
        self._listening = ExitStack()
        self._answered, self._has_spoken = digest.ledger.count, False

    def call_failed(self) -> None:
        """This only takes a note, because the program may well end here."""
        self._ledger.before_next = self._ask

    def catch_up_later(self, finish_call: Callable[[], None]) -> None:
        """Has `finish_call` run first if this rank's next collective is one of the program's own.

        A forward may raise on one rank after its last gather, as when the loss runs out of memory. A loop then tells
        all ranks to skip the batch, while the others still wait for this one in the check that ends their call.
        """
        thread = threading.get_ident()

        def before_collective(group: int, ranks: list[int], name: str) -> None:
            if threading.get_ident() == thread and set(ranks).issuperset(self._ranks):
                self._listening.close()
                finish_call()

        self._listening.close()
        meetings.listen(self._listening, before_collective)

    def explain(self, error: BaseException) -> None:
        """A rank that was stuck gets a broken connection when the one that failed has exited."""
        if self.verdict is not None and not isinstance(error, RankMismatchError):
            raise RankMismatchError(self.verdict) from error

    def _roll_call(self) -> RollCall:
        """It is made anew each time, because the program may replace its process group."""
        return RollCall(f"lookout/{hash(self._ranks)}", list(self._ranks))

    def _ask(self) -> None:
        """If some rank gives no answer in time, the collective goes ahead."""
        self._listening.close()
        count, total, deadline = self._ledger.count, self._ledger.total, time.monotonic() + LONG_WAIT
        with suppress(dist.DistError):
            roll_call, totals = self._roll_call(), dict[int, int]()
            roll_call.post(count, total)
            roll_call.store.append("questions", json.dumps([count, total, roll_call.rank]) + "\n")
            while self.verdict is None and len(totals) < len(self._ranks) and time.monotonic() < deadline:
                time.sleep(0.05 * bool(totals))
                totals = roll_call.read(count)
            if others := [rank for rank, theirs in totals.items() if theirs != total]:
                self.verdict = _verdict(roll_call.rank, others)
        if self.verdict is not None:
            raise RankMismatchError(self.verdict)
        self._ledger.before_next = None

    def _start(self, undo: ExitStack) -> None:
        stopping = threading.Event()
        thread = threading.Thread(target=self._run, args=(stopping,), name="zero3_ckpt lookout", daemon=True)

        def stop() -> None:
            stopping.set()
            thread.join(INTERVAL)

        thread.start()
        undo.callback(_lookouts.pop, self._ranks)
        undo.callback(self._listening.close)
        undo.callback(setattr, self._ledger, "before_next", None)
        undo.callback(atexit.unregister, atexit.register(stop))
        undo.callback(stop)

    def _run(self, stopping: threading.Event) -> None:
        count, wakes = -1, 0
        while not stopping.wait(INTERVAL):
            count, wakes = self._ledger.count, wakes + 1 if count == self._ledger.count else 0
            with suppress(RuntimeError, ValueError):  # The store or the process group may be gone.
                if wakes:
                    self._answer()
                if wakes == LONG_WAIT // INTERVAL:
                    self._post_position()
                elif wakes == LONG_WAIT // INTERVAL + 2:
                    self._speak_if_ahead()
        with suppress(RuntimeError, ValueError):
            self._post_position()  # A rank that goes on alone after this one's end is not waiting for it.

    def _post_position(self) -> None:
        self._roll_call().post("position", [self._ledger.count, self._ledger.total])

    def _answer(self) -> None:
        roll_call = self._roll_call()
        if not roll_call.store.check(["questions"]):
            return
        for count, theirs, rank in sorted(map(json.loads, roll_call.store.get("questions").splitlines())):
            if self._answered < count <= self._ledger.count and rank != roll_call.rank:
                self._answered = count
                ours = next((total for place, total, *_ in list(self._ledger.recent) if place == count), theirs)
                if ours != theirs and self.verdict is None:
                    self.verdict = _verdict(rank, [roll_call.rank])
                    print(f"zero3_ckpt: {self.verdict}", file=sys.stderr, flush=True)
                roll_call.post(count, ours)

    def _speak_if_ahead(self) -> None:
        ledger, positions = self._ledger, self._roll_call().read("position")
        own = [ledger.count, ledger.total]
        others = [r for r in self._ranks if (theirs := positions.get(r, [0, 0])) != own and theirs[0] <= ledger.count]
        if others and ledger.recent and not self._has_spoken:
            self._has_spoken, (*_, collective, name) = True, ledger.recent[-1]
            print(
                f"zero3_ckpt: rank {dist.get_rank()} has waited {LONG_WAIT:g} s for rank {_listed(others)}. Its latest "
                f"collective is {_DOING[collective].format(name)}, which they have not started. Unless they are only "
                f"slow, ranks have taken different branches. {UNEVEN_RANKS_REMEDY}",
                file=sys.stderr,
                flush=True,
            )


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")


def _verdict(failed: int, others: list[int]) -> str:
    return (
        f"A forward or backward raised on rank {failed} while rank {_listed(others)} went on, so their collectives no "
        "longer match. No weight has changed since the last step. Resume from the last checkpoint."
    )
