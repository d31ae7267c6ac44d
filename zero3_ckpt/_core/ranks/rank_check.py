"""Checks, before each optimizer step and before an evaluation returns, that all ranks have done the same.

A collective does not know which weights it carries. If two ranks gather different weights of one size, both get
a mixture and no error. So each rank keeps a running hash of what it put into each collective.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.ranks.log import Collective, CollectiveLog
from zero3_ckpt._errors import UNEVEN_RANKS_REMEDY, RankMismatchError, Zero3CkptError


class FailureWatch:
    """Follows up a forward or backward that has raised, and may have done so on this rank alone.

    This one has no other ranks to ask. `_channel/` has a subclass that does.
    """

    is_in_doubt = False

    def note_failure(self) -> None:
        """This only takes a note, because the program may well end here."""

    def others_go_on_to(self, collective: Collective) -> bool:
        """Whether this is the other ranks' next collective."""
        return False

    def ask_other_ranks(self) -> None:
        """Raises unless the collective that this rank has just logged is theirs too."""


class RankCheck:
    """Notes one model's collectives in the log of its ranks, and compares that log with the other ranks'."""

    def __init__(self, group: Any, log: CollectiveLog, failure_watch: FailureWatch) -> None:
        self.group = group
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self.log = log
        self.failure_watch = failure_watch
        self.failed_steps = 0  # Other ranks may have taken these. An engine that is made later starts afresh.
        self._earlier_failures = len(log.failures)

    def has_failed(self) -> bool:
        """Whether a check on these ranks has failed since this was made."""
        return len(self.log.failures) > self._earlier_failures

    def note(self, collective: Collective, weights: Sequence[ShardedParam] = ()) -> None:
        """Call this just before each collective."""
        self.log.append(collective, weights)
        if self.failure_watch.is_in_doubt and collective not in (Collective.DISCARD, Collective.CLIP):
            self.failure_watch.ask_other_ranks()

    def agree(self, *values: int, logged_as: Collective = Collective.AGREEMENT) -> list[int]:
        """The maximum of each value over the ranks. The host waits for it."""
        self.note(logged_as)
        return self._highest(*values)

    def _highest(self, *values: int) -> list[int]:
        if len(self.ranks) == 1:
            return list(values)
        extremes = torch.tensor(values, dtype=torch.int64, device=get_accelerator().current_device_name())
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        return readback.to_python(extremes)

    def compare(self, fault: int, lacks_a_gradient: bool, has_edits: bool) -> tuple[int, bool, bool]:
        """Raises on every rank, now and at every later step, if they differ. Returns each argument's highest value."""
        log = self.log
        if self.has_failed():
            kind, message = log.failures[-1]
            raise kind(message)
        self.note(Collective.STEP)
        values = (self._digest(), -self._digest(), log.length, fault, int(lacks_a_gradient), int(has_edits))
        highest, lowest_negated, log.length, fault, any_lacks_one, any_has_edits = self._highest(*values)
        log.recent.clear()
        log.hash = 0
        if highest != -lowest_negated:
            self._fail_with_mismatch(
                "gathered, reduced, clipped or discarded different things since the last step", "gradients"
            )
        log.steps += 1
        return fault, bool(any_lacks_one), bool(any_has_edits)

    @outside_modes
    def compare_after_call(self, fault: torch.Tensor | None, waits: bool) -> int:
        """Like `compare`, for outputs that no step may follow. Without `waits`, this rank leaves the result unread.

        The caller has noted `CALL_CHECK`.
        """
        if len(self.ranks) == 1:
            return readback.to_python(fault) if waits and fault is not None else 0
        extremes = torch.tensor([self._digest(), -self._digest(), 0], device="cpu")
        extremes = extremes.to(get_accelerator().current_device_name(), non_blocking=True)
        if fault is not None:
            extremes[2] = fault
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if not waits:
            return 0
        highest, lowest_negated, highest_fault = readback.to_python(extremes)
        if highest != -lowest_negated:
            self.log.hash = 0
            self._fail_with_mismatch("gathered different weights in this call or an earlier one", "outputs")
        return highest_fault

    def fail(self, error: Zero3CkptError) -> NoReturn:
        """Stops every engine that is on these ranks now from taking a step, since the fault may be in any of them."""
        self.log.failures.append((type(error), str(error)))
        raise error

    def _digest(self) -> int:
        return self.log.hash + self.failed_steps

    def _fail_with_mismatch(self, what: str, results: str) -> NoReturn:
        self.fail(
            RankMismatchError(
                f"Ranks {what}, so these {results} are wrong. No weight has changed. If one rank failed alone, resume "
                "from the last checkpoint. Otherwise start the job with `zero3-ckpt run --check-ranks` to see where "
                f"the ranks part. {UNEVEN_RANKS_REMEDY}"
            )
        )
