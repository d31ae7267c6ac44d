"""Checks, before each optimizer step and before an evaluation returns, that all ranks have done the same.

A collective does not know which weights it carries. If two ranks gather different weights of one size, both get
a mixture and no error. So each rank keeps a running hash of what it put into each collective.
"""

from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero3_ckpt import _torch
from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError, Zero3CkptError
from zero3_ckpt._weights import Weight

MODULUS = 2**61 - 1
_MOST_REMEMBERED = 2**14  # On a GPU the host may be many collectives ahead of the one that is stuck.


class Collective(IntEnum):
    ALL_GATHER = 1
    REDUCE = 2
    DISCARD = 3  # Reduced gradients were dropped, which every rank has to do alike.
    STEP = 4
    CACHE_CHECK = 5
    CALL_CHECK = 6


class Ledger:
    """What all engines on one set of ranks have done. So a policy's step also covers its reference model's gathers."""

    def __init__(self) -> None:
        self.count = self.total = 0
        self.gathers = self.steps = 0
        self.failures: list[tuple[type[Zero3CkptError], str]] = []
        self.recent: deque[tuple[int, int, Collective, str]] = deque(maxlen=_MOST_REMEMBERED)
        self.before_next: Callable[[], None] | None = None  # It is called once, before the next collective.


_ledgers: dict[tuple[int, ...], Ledger] = {}


class Digest:
    def __init__(self, group: Any) -> None:
        self.group = group
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self.ledger = _ledgers.setdefault(self.ranks, Ledger())
        self._earlier_failures = len(self.ledger.failures)

    def has_failed(self) -> bool:
        """Whether a check on these ranks has failed since this was made."""
        return len(self.ledger.failures) > self._earlier_failures

    def note(self, collective: Collective, weights: Sequence[Weight] = ()) -> None:
        ledger = self.ledger
        ledger.count += 1
        ledger.gathers += collective is Collective.ALL_GATHER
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
        ledger = self.ledger
        if self.has_failed():
            kind, message = ledger.failures[-1]
            raise kind(message)
        self.note(Collective.STEP)
        highest, lowest_negated, ledger.count, fault = self.highest(ledger.total, -ledger.total, ledger.count, fault)
        ledger.recent.clear()
        ledger.total = 0
        if highest != -lowest_negated:
            self._fail_with_mismatch("gathered, reduced or discarded different things since the last step", "gradients")
        ledger.steps += 1
        return fault

    @_torch.housekeeping
    def compare_after_call(self, fault: torch.Tensor | None, waits: bool) -> int:
        """Like `compare`, for outputs that no step may follow. Without `waits`, this rank leaves the result unread.

        The caller has noted `CALL_CHECK`.
        """
        if len(self.ranks) == 1:
            return int(fault) if waits and fault is not None else 0
        extremes = torch.tensor([self.ledger.total, -self.ledger.total, 0], device="cpu")
        extremes = extremes.to(get_accelerator().current_device_name(), non_blocking=True)
        if fault is not None:
            extremes[2] = fault
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if not waits:
            return 0
        highest, lowest_negated, highest_fault = extremes.tolist()
        if highest != -lowest_negated:
            self.ledger.total = 0
            self._fail_with_mismatch("gathered different weights in this call or an earlier one", "outputs")
        return highest_fault

    def fail(self, error: Zero3CkptError) -> NoReturn:
        """Stops every engine that is on these ranks now from taking a step, since the fault may be in any of them."""
        self.ledger.failures.append((type(error), str(error)))
        raise error

    def _fail_with_mismatch(self, what: str, results: str) -> NoReturn:
        self.fail(
            RankMismatchError(
                f"Ranks {what}, so these {results} are wrong. No weight has changed. If one rank failed alone, resume "
                "from the last checkpoint. Otherwise start the job with `zero3-ckpt run --check-ranks` to see where "
                f"the ranks part. {UNEVEN_RANKS_REMEDY}"
            )
        )
