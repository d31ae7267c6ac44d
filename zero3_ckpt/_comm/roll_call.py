"""Lets ranks tell each other what they are doing through the rendezvous store, which can time out and go on."""

import json
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from zero3_ckpt import _torch

_GOODBYE = timedelta(seconds=5)


class RollCall:
    def __init__(self, name: str, ranks: list[int]) -> None:
        self.store = dist.PrefixStore(f"zero3_ckpt/{name}", _torch.rendezvous_store())
        self.ranks, self.rank = ranks, dist.get_rank()

    def post(self, topic: object, note: Any) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(note))

    def withdraw(self, topic: object) -> None:
        self.store.delete_key(f"{topic}/{self.rank}")

    def take(self, topic: object, note: Any, timeout: float) -> dict[int, Any]:
        """Posts this rank's note, and returns the notes of all ranks that post theirs within `timeout` seconds."""
        self.post(topic, note)
        keys = {rank: f"{topic}/{rank}" for rank in self.ranks}
        with suppress(dist.DistStoreError):
            self.store.wait(list(keys.values()), timedelta(seconds=timeout))
        if not self.store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self.store.check([key])}
        return dict(zip(keys, map(json.loads, self.store.multi_get(list(keys.values()))), strict=True))

    def say_goodbye(self, present: list[int]) -> None:
        """Rank 0 hosts the store, so it must not exit before the others have read the notes."""
        with suppress(dist.DistError):
            self.store.set(f"read/{self.rank}", "")
            self.store.wait([f"read/{rank}" for rank in present], _GOODBYE)
