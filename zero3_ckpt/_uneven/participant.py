"""Carries out on this rank the gathers and reductions that any rank has asked for."""

import operator
from contextlib import ExitStack

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.param import AVAILABLE, ShardedParam, in_batches
from zero3_ckpt._core.self_check.checker import SelfCheck


class Participant:
    """One engine's part in a `Negotiation`, which calls it once the ranks have agreed."""

    def __init__(
        self,
        weights: list[ShardedParam],
        gatherer: Gatherer,
        reducer: Reducer | None,
        self_check: SelfCheck,
        batch_size: int,
    ) -> None:
        self.weights = sorted(weights, key=operator.attrgetter("index"))
        self.wanted: set[ShardedParam] = set()  # What this rank itself is asking to gather.
        self.to_reduce: dict[ShardedParam, None] = {}  # What it has yet to ask to reduce.
        self._gatherer = gatherer
        self._reducer = reducer
        self._self_check = self_check
        self._batch_size = batch_size
        self._has_gathered = False  # It has done so since the last evaluation.

    @outside_modes
    def serve(self, gather: list[ShardedParam], reduce: list[ShardedParam]) -> None:
        if reduce and self._reducer is not None:
            for weight in reduce:
                self.to_reduce.pop(weight, None)
            self._reducer.reduce(reduce)
        # Many ranks may each want another block, and only one block's worth should be here at a time.
        for batch in in_batches(gather, self._batch_size):
            self._gather(batch)
            self._has_gathered = True

    def call_ended(self, is_training: bool) -> None:
        """All ranks are in one round, after which some will return a call's outputs to the user's code."""
        if self._has_gathered and not (is_training and self._reducer is not None):
            self._has_gathered = False
            self._gatherer.wait_for_all()
            # The rounds have made every rank gather the same weights, so the ranks' hashes need no comparing.
            self._self_check.call_ended(has_gathered=False, is_evaluation=True)

    def _gather(self, batch: list[ShardedParam]) -> None:
        gatherer = self._gatherer
        for_others = [weight for weight in batch if weight not in self.wanted]
        gatherer.wait(for_others)
        new = [weight for weight in for_others if weight.parameter.ds_status is not AVAILABLE]
        with ExitStack() as stack:
            # Only what is missing can be gathered, so what this rank already has is put aside for the moment.
            for weight in for_others:
                if weight.parameter.ds_status is AVAILABLE:
                    stack.enter_context(weight.put_aside())
            gatherer.start(batch)
            gatherer.wait(for_others)
        gatherer.free_even_if_held([weight for weight in new if not weight.parameter.ds_persist])
        if any(weight.parameter.ds_persist for weight in new):
            gatherer.streams.synchronize()  # Any stream may read these, with no call to wait for them.
