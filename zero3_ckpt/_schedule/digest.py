"""Checks, before each optimizer step, that all ranks have issued the same collectives.

A collective does not know which weights it carries. If two ranks gather different weights of one size, both get
a mixture and no error. So each rank keeps a running hash of what it put into each collective.
"""

from collections import Counter
from collections.abc import Iterable
from enum import IntEnum

import torch
import torch.distributed as dist

from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError

_MODULUS = 2**61 - 1
# The engines on one set of ranks share a total, so a policy's step also covers its reference model's gathers.
_totals: Counter[tuple[int, ...]] = Counter()


class Collective(IntEnum):
    ALL_GATHER = 1
    REDUCE = 2


class Digest:
    def __init__(self, group: dist.ProcessGroup, device: torch.device | str) -> None:
        self._group, self._device = group, device
        self._ranks = tuple(dist.get_process_group_ranks(group))
        self._count = 0
        self._has_failed = False

    def note(self, collective: Collective, indices: Iterable[int]) -> None:
        self._count += 1
        _totals[self._ranks] += hash((self._count, int(collective), *indices)) % _MODULUS

    def compare(self) -> None:
        """Raises on every rank, now and at every later step, if they differ."""
        if len(self._ranks) > 1 and not self._has_failed:
            total = _totals.pop(self._ranks, 0) % _MODULUS
            extremes = torch.tensor([total, -total], device=self._device)
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group)
            highest, lowest_negated = extremes.tolist()
            self._has_failed = highest != -lowest_negated
        if self._has_failed:
            raise RankMismatchError(
                "Ranks gathered or reduced different parameters since the last step, so these gradients are wrong. "
                "No weight has changed. Start the job with `zero3-ckpt run --check-ranks` to see where the ranks "
                f"part. {UNEVEN_RANKS_REMEDY}"
            )
