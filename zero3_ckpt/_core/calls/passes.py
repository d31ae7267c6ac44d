"""What happens at the start and end of a model's outermost forward, and of its outermost backward."""

import torch
from torch import nn

from zero3_ckpt._core.backward_thread import OneThread
from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gathers.prefetcher import Prefetcher
from zero3_ckpt._core.gathers.record import BACKWARD
from zero3_ckpt._core.gradients.step import Step
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.param_group import ParamGroups
from zero3_ckpt._core.persistent import PersistentWeights


class Passes:
    """Hands control over between the user's code and one model. `ModelState` and `BackwardCalls` call it."""

    def __init__(
        self,
        groups: ParamGroups,
        persistent: PersistentWeights,
        prefetcher: Prefetcher,
        collectives: Collectives,
        step: Step | None,
        thread: OneThread,
    ) -> None:
        self._groups = groups
        self._persistent = persistent
        self._prefetcher = prefetcher
        self._collectives = collectives
        self._step = step
        self._thread = thread
        self._lent: list[ShardedParam] = []  # The persistent weights, while a pass runs.

    def forward_began(self, module: nn.Module) -> None:
        persistent = self._groups.persistent()
        self._persistent.drop_if_outdated(persistent)
        self._collectives.gatherer.streams.pass_begins()
        self._prefetcher.begin(module)
        self._collectives.forward_began()
        self._gather_persistent(persistent)

    def forward_ended(self, is_evaluation: bool) -> None:
        """An evaluation is a forward that no backward of this engine will follow."""
        self._take_back_persistent()
        self._prefetcher.pause()
        self._collectives.returning_to_user(is_training=torch.is_grad_enabled())
        self._collectives.forward_ended(is_evaluation)

    def forward_failed(self) -> None:
        self._take_back_persistent()
        self._prefetcher.pause_after_failure()
        self._collectives.forward_failed()

    def backward_began(self, inside_forward: bool) -> None:
        if self._step is not None:
            self._step.task_began()
        if not inside_forward:
            torch.clear_autocast_cache()  # See [Note: autocast's cache].
            self._groups.expire_user_gathers()
            self._collectives.gatherer.streams.pass_begins()
            self._prefetcher.begin(BACKWARD)
            self._gather_persistent(self._groups.persistent())

    def backward_ended(self, has_raised: bool, inside_forward: bool) -> None:
        """Every call has closed by now."""
        if has_raised:
            self._collectives.backward_failed()
        if not inside_forward:
            self._release_after_backward(has_raised)
        if self._step is None:
            self._thread.release()
        elif has_raised:
            self._step.task_raised()
        else:
            self._step.task_ended(inside_forward)

    def _release_after_backward(self, has_raised: bool) -> None:
        self._take_back_persistent()
        if self._step is not None:
            self._step.grad_sync.forget_calls()
        if has_raised:
            self._prefetcher.abort_pass()
        else:
            self._prefetcher.pause()
            self._collectives.returning_to_user(is_training=True)

    def _gather_persistent(self, persistent: list[ShardedParam]) -> None:
        """They are missing at first, and after GatheredParameters. Any code in the pass may use them as they are."""
        self._collectives.gather_exactly(persistent)
        self._take_back_persistent()  # An interruption may have skipped the end of the last pass.
        ShardedParam.pass_begins(persistent)
        self._lent = persistent

    def _take_back_persistent(self) -> None:
        lent, self._lent = self._lent, []
        ShardedParam.pass_ended(lent)
