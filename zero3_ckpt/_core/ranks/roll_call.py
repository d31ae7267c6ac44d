"""Lets ranks tell each other what they are doing through the rendezvous store, which can time out and go on."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zero3_ckpt._compat import torch_internals

_GRACE = 5.0  # In seconds.


class RollCall:
    """Notes that each rank posts under a topic. The watchdog, the rank guard and uneven ranks use it."""

    def __init__(self, name: str, ranks: list[int]) -> None:
        self.store: Any = dist.PrefixStore(f"zero3_ckpt/{name}", torch_internals.rendezvous_store())
        self.ranks = ranks
        self.rank = dist.get_rank()

    def post(self, topic: object, note: Any) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(note))

    def withdraw(self, topic: object) -> None:
        self.store.delete_key(f"{topic}/{self.rank}")

    def read(self, topic: object) -> dict[int, Any]:
        """The notes that have been posted so far, by rank."""
        keys = {rank: f"{topic}/{rank}" for rank in self.ranks}
        if not self.store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self.store.check([key])}
        return dict(zip(keys, map(json.loads, self.store.multi_get(list(keys.values()))), strict=True))

    def take(self, topic: object, note: Any, timeout: float) -> dict[int, Any]:
        """Posts this rank's note, and returns the notes of all ranks that post theirs within `timeout` seconds.

        Raises DistError if the store's host, usually rank 0, has exited or cannot be reached.
        """

        def call() -> dict[int, Any]:
            self.post(topic, note)
            self._wait_for(topic, self.ranks, timeout)
            return self.read(topic)

        return within(timeout + _GRACE, call)

    def say_goodbye(self, present: list[int]) -> None:
        """Rank 0 hosts the store, so it must not exit before the others have read the notes."""

        def call() -> None:
            self.post("read", "")
            self._wait_for("read", present, _GRACE)

        with suppress(dist.DistError):
            within(2 * _GRACE, call)

    def _wait_for(self, topic: object, ranks: list[int], timeout: float) -> None:
        with suppress(RuntimeError):  # A file store's timeout has no class of its own.
            self.store.wait([f"{topic}/{rank}" for rank in ranks], timedelta(seconds=timeout))


def within(seconds: float, function: Callable[[], Any]) -> Any:
    """Over a broken link the store's own timeouts wait for an answer too. An executor's thread would delay the exit."""
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:
        return function()  # Python 3.12.0 to 3.12.2 start no thread once the program has come to its end.
    if not wait([outcome], seconds).done:
        raise dist.DistError("the rendezvous store does not answer")
    return outcome.result()
