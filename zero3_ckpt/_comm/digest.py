"""Checks, before each optimizer step, that all ranks have done the same and that each rank's gradient is sound.

A collective does not know which weights it carries. If two ranks gather different weights of one size, both get
a mixture and no error. So each rank keeps a running hash of what it put into each collective.
"""

from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError
from zero3_ckpt._weights import Weight

MODULUS = 2**61 - 1
_MOST_REMEMBERED = 2**14  # On a GPU the host may be many collectives ahead of the one that is stuck.


class Collective(IntEnum):
    ALL_GATHER = 1
    REDUCE = 2
    DISCARD = 3  # Reduced gradients were dropped, which every rank has to do alike.
    STEP = 4
    CACHE_CHECK = 5


class Ledger:
    """What all engines on one set of ranks have done. So a policy's step also covers its reference model's gathers."""

    def __init__(self) -> None:
        self.count = self.total = 0
        self.recent: deque[tuple[int, int, Collective, str]] = deque(maxlen=_MOST_REMEMBERED)
        self.before_next: Callable[[], None] | None = None  # It is called once, before the next collective.


_ledgers: dict[tuple[int, ...], Ledger] = {}


class Digest:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self.ledger = _ledgers.setdefault(self.ranks, Ledger())
        self._has_failed = False

    def note(self, collective: Collective, weights: Sequence[Weight] = ()) -> None:
        ledger = self.ledger
        ledger.count += 1
        ledger.total = hash((ledger.total, collective + 0, *[weight.index for weight in weights])) % MODULUS
        ledger.recent.append((ledger.count, ledger.total, collective, weights[0].name if weights else ""))
        if ledger.before_next is not None and collective is not Collective.DISCARD:
            ledger.before_next()

    def highest(self, *values: int) -> list[int]:
        """The maximum of each value over the ranks. The host waits for it."""
        if len(self.ranks) == 1:
            return list(values)
        extremes = torch.tensor(values, device=get_accelerator().current_device_name())
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        return extremes.tolist()

    def compare(self, fault: int = 0) -> int:
        """Raises on every rank, now and at every later step, if they differ. Returns any rank's highest `fault`."""
        if not self._has_failed:
            self.note(Collective.STEP)
            ledger = self.ledger
            highest, lowest_negated, ledger.count, fault = self.highest(
                ledger.total, -ledger.total, ledger.count, fault
            )
            ledger.recent.clear()
            ledger.total, self._has_failed = 0, highest != -lowest_negated
        if self._has_failed:
            raise RankMismatchError(
                "Ranks gathered, reduced or discarded different things since the last step, so these gradients are "
                "wrong. No weight has changed. If one rank failed alone, resume from the last checkpoint. Otherwise "
                f"start the job with `zero3-ckpt run --check-ranks` to see where the ranks part. {UNEVEN_RANKS_REMEDY}"
            )
        return fault
