"""Checks, before each optimizer step, that all ranks have done the same and that each rank's gradient is sound.

A collective does not know which weights it carries. If two ranks gather different weights of one size, both get
a mixture and no error. So each rank keeps a running hash of what it put into each collective.
"""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError

MODULUS = 2**61 - 1
# The engines on one set of ranks share a total, so a policy's step also covers its reference model's gathers.
_totals: Counter[tuple[int, ...]] = Counter()


class Collective(IntEnum):
    ALL_GATHER = 1
    REDUCE = 2
    DISCARD = 3  # Reduced gradients were dropped, which every rank has to do alike.


class Digest:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self._count = 0
        self._has_failed = False

    def note(self, collective: Collective, indices: Iterable[int]) -> None:
        self._count += 1
        _totals[self.ranks] += hash((self._count, collective + 0, *indices)) % MODULUS

    def highest(self, *values: int) -> list[int]:
        """The maximum of each value over the ranks. The host waits for it."""
        if len(self.ranks) == 1:
            return list(values)
        extremes = torch.tensor(values, device=get_accelerator().current_device_name())
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
        return extremes.tolist()

    def compare(self, fault: int = 0) -> int:
        """Raises on every rank, now and at every later step, if they differ. Returns any rank's highest `fault`."""
        if not self._has_failed:
            total = _totals.pop(self.ranks, 0) % MODULUS
            highest, lowest_negated, fault = self.highest(total, -total, fault)
            self._has_failed = highest != -lowest_negated
        if self._has_failed:
            raise RankMismatchError(
                "Ranks gathered, reduced or discarded different things since the last step, so these gradients are "
                "wrong. No weight has changed. If one rank failed alone, resume from the last checkpoint. Otherwise "
                f"start the job with `zero3-ckpt run --check-ranks` to see where the ranks part. {UNEVEN_RANKS_REMEDY}"
            )
        return fault
