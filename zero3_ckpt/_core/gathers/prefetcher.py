"""Decides what to gather with and ahead of each call, and what to keep after it.

[Note: prefetching]
The prefetcher records the weights that calls acquire, and expects the same order next time. On entering a bucket of
that record, which is about one block, it starts the all-gather for the next bucket. A wrong prediction costs only
traffic: a weight that is missing is gathered on demand, and one that was passed over is released. All ranks
mispredict alike, so no collective is needed to recover.

Three rules say what stays gathered:
1. A model that fits both limits stays until its last use before the optimizer's step.
2. While calls without gradients repeat, as much stays as the limits allow.
3. Otherwise the bucket in use stays, and as much of the next as fits. A forward's last bucket is its backward's first.
Whatever stays is hidden while the user's code runs. See [Note: the cache].
"""

from collections.abc import Collection, Iterable, Sequence

import torch

from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gathers.history import BACKWARD, History
from zero3_ckpt._core.gathers.plan import RETURN, Bucket, Plan, Use
from zero3_ckpt._core.param import AVAILABLE, NOT_AVAILABLE, ShardedParam, missing, size_of
from zero3_ckpt._core.sizes import Sizes

_MOST_USES_IN_A_PASS = 2**16  # This bounds the record of a loop that never calls the engine again.
# Two calls in a row are a reference and a policy, or two towers. From this many on, it may be generation.
_CALLS_IN_A_GENERATION = 3


class Prefetcher:
    """Owns the gathered weights of one model. Calls `acquire` and `release` them here, in forward and in backward."""

    def __init__(
        self, collectives: Collectives, sizes: Sizes, weights: Iterable[ShardedParam], peers: Sequence["Prefetcher"]
    ) -> None:
        """`peers` has the prefetchers of all engines on these ranks, whose models may share weights with this one."""
        self._collectives = collectives
        self._gatherer = collectives.gatherer
        self._sizes = sizes
        self._peers = peers
        self._sharded = {weight for weight in weights if not weight.parameter.ds_persist}
        self._live: dict[ShardedParam, None] = {}  # What was gathered through here, and not freed since.
        self._live_size = 0

        # What stays gathered, by the three rules.
        self._keeps_all = size_of(self._sharded) <= sizes.max_kept
        self._expects_step = False  # The model was freed after backward, and the step has not come yet.
        self._is_used_after_backward = False  # The loop has once needed it again before the step.
        self._kept: Collection[ShardedParam] = ()
        self._calls_in_a_row = 0
        self._first_in_backward: Bucket | None = None

        # The running pass.
        self._history = History(sizes.gather_bucket)
        self._starting: object = None  # The outermost module or BACKWARD, until it acquires its first sharded weight.
        self._kinds: dict[object, None] = {}  # The outermost modules of this pass.
        self._uses: list[Use] = []
        self._plan: Plan | None = None
        self._cursor = 0  # The position in the plan of the use that is expected next.
        self._bucket: Bucket | None = None
        self._prefetched: Bucket | None = None

    def begin(self, kind: object) -> None:
        """Control leaves the user's code. A call that gathers nothing leaves no trace, so one rank may make it."""
        self._starting = kind

    def pause(self) -> None:
        """Control returns to the user's code, which must find no weight in flight, and none that is kept."""
        if self._starting is None and self._uses:
            if BACKWARD in self._kinds:
                self._finish_pass()
            elif not self._follow(RETURN):
                self._free_unwanted(self._live)
        self._starting = None
        self._gatherer.wait_for_all()
        idle = [weight for weight in _idle(self._live) if weight.parameter.ds_status is AVAILABLE]
        if idle:
            self._gatherer.hide([weight for weight in idle if not weight.parameter.is_external_param])
        if not self._collectives.ranks_call_alike:
            # Nothing is kept, so that code which gathers only what is missing asks for the same on every rank.
            self._finish_pass()

    def pause_after_failure(self) -> None:
        """Frees everything, unless the forward had got all of its weights. Other ranks may then have finished it."""
        if not self._collectives.ranks_call_alike:
            self.discard()
            return
        if self._plan is None:
            has_all_weights = self._sharded <= self._live.keys()
        else:
            has_all_weights = self._plan.uses[self._cursor : self._cursor + 1] in ([], [RETURN])
        self.pause()
        if not has_all_weights:
            self.release_all()

    def acquire(self, holder: object, weights: Sequence[ShardedParam]) -> None:
        """Gathers the weights, and keeps them gathered until the holder releases them."""
        wanted = []
        for weight in weights:
            if not weight.parameter.ds_persist:
                weight.holders.add(holder)
                if not weight.gathered_by_user:
                    wanted.append(weight)
        use = tuple(wanted)
        if use:
            self._advance(use)
            needed = missing(use)
            if needed:
                if self._kept and not self._fits(needed):
                    self._stop_keeping()
                self._gather([*needed, *self._rest_of_bucket(use, needed)])
            self._prefetch()  # This comes before the wait, so that the network is never idle.
        self._gatherer.wait(weights)
        self._gatherer.observer.acquired(use)

    def release(self, holder: object, weights: Collection[ShardedParam]) -> None:
        for weight in weights:
            weight.holders.discard(holder)
        self._free_unwanted(weights)
        self._gatherer.observer.released(weights)

    def is_generating(self) -> bool:
        return self._calls_in_a_row >= _CALLS_IN_A_GENERATION

    def expect_step(self) -> None:
        """Frees a model that fits the limits after a step's last backward, unless this loop has used it after one."""
        if self._keeps_all and not self._is_used_after_backward:
            self.release_all()
            self._expects_step = True

    def release_all(self) -> None:
        """Ends the pass, and also frees a model that fits the limits. This precedes any change to the shards."""
        keeps_all = self._keeps_all
        self._keeps_all = False
        self._expects_step = False
        try:
            self._finish_pass()
        finally:
            self._keeps_all = keeps_all

    def discard(self) -> None:
        """Follows an exception. It frees everything, and learns nothing from the pass."""
        self._uses = []
        self.release_all()

    # Passes

    def _advance(self, use: Use) -> None:
        """Moves on to this use, and frees what the plan has left behind."""
        is_new_pass = False
        if self._starting is not None:
            self._reveal_kept()
            is_new_pass = self._start_pass()
        bucket = self._bucket
        if not self._follow(use) or is_new_pass:
            self._free_unwanted(self._live)
        elif bucket is not None and bucket is not self._bucket:
            self._free_unwanted(bucket.weights)

    def _start_pass(self) -> bool:
        """Returns False for a module that the loop calls directly after an engine call, which extends that pass."""
        kind = self._starting
        self._starting = None
        self._is_used_after_backward |= self._expects_step
        if 0 < len(self._uses) < _MOST_USES_IN_A_PASS and kind is not BACKWARD and kind not in self._kinds:
            self._kinds[kind] = None
            return False
        self._record_pass()
        self._kinds = {kind: None}
        self._plan = self._history.predict(kind)
        self._cursor = 0
        self._bucket = None
        self._prefetched = None
        self._first_in_backward = None
        backward = None if kind is BACKWARD else self._history.predict_following_backward()
        if backward is not None and backward.buckets[0].size <= self._sizes.max_kept:
            self._first_in_backward = backward.buckets[0]
        for weight in missing(self._live):
            self._forget(weight)  # The user's code or an optimizer has partitioned it.
        for peer in self._peers:
            if peer is not self and peer._calls_in_a_row:
                peer._stop_keeping()
        self._calls_in_a_row = 0 if kind is BACKWARD else self._calls_in_a_row + 1
        self._kept = self._choose_kept()
        return True

    def _finish_pass(self) -> None:
        """Frees what was kept or gathered ahead for the pass."""
        self._record_pass()
        self._kinds = {}
        self._plan = None
        self._bucket = None
        self._starting = None
        self._stop_keeping()
        self._gatherer.wait_for_all()

    def _record_pass(self) -> None:
        if self._uses:
            self._history.record(next(iter(self._kinds)), self._uses)
        self._uses = []

    def _follow(self, use: Use) -> bool:
        """Records a use and moves through the plan. Returns whether it was the expected one."""
        self._uses.append(use)
        plan = self._plan
        if plan is None:
            return True
        position = self._cursor
        is_expected = position < len(plan.uses) and plan.uses[position] == use
        if not is_expected:
            found = plan.find(use, position)
            if found is None:
                return False
            position = found
            self._prefetched = None
        self._cursor = position + 1
        self._bucket = plan.buckets[position]
        return is_expected

    # Gathering

    def _rest_of_bucket(self, use: Use, needed: list[ShardedParam]) -> list[ShardedParam]:
        if self._bucket is None or not self._sizes.prefetches:
            return []
        last_use = self._bucket.weights
        in_use = set(use)
        rest = [weight for weight in missing(last_use) if weight not in in_use and last_use[weight] >= self._cursor]
        return self._gatherer.read_ahead(rest) if rest and self._fits([*needed, *rest]) else []

    def _prefetch(self) -> None:
        bucket = self._bucket
        if bucket is None or not self._sizes.prefetches:
            return
        following = bucket.following
        if following is None or following is self._prefetched:
            return
        ahead = missing(following.weights)
        if bucket.size + following.size > self._sizes.max_live:
            ahead = self._part_that_fits(ahead)
        if ahead and not self._fits(ahead):
            return  # It is tried again at the next call, after some releases.
        self._prefetched = following
        ahead = self._gatherer.read_ahead(ahead)
        if ahead:
            self._gather(ahead)

    def _part_that_fits(self, weights: list[ShardedParam]) -> list[ShardedParam]:
        part = []
        room = self._sizes.max_live - self._live_size
        for weight in weights:
            if weight.size <= room:
                part.append(weight)
                room -= weight.size
        return part

    def _fits(self, weights: list[ShardedParam]) -> bool:
        added = sum([weight.size for weight in weights if weight not in self._live])
        return self._live_size + added <= self._sizes.max_live

    def _gather(self, weights: list[ShardedParam]) -> None:
        self._count_as_live(weights)
        self._collectives.start_gather(weights)

    def _count_as_live(self, weights: list[ShardedParam]) -> None:
        self._live_size += sum([weight.size for weight in weights if weight not in self._live])
        self._live.update(dict.fromkeys(weights))

    def _forget(self, weight: ShardedParam) -> None:
        del self._live[weight]
        self._live_size -= weight.size

    # Keeping and freeing

    def _reveal_kept(self) -> None:
        """This includes what another engine has kept of the weights that the two share."""
        candidates = dict(self._live)
        for peer in self._peers:
            if peer is not self:
                candidates.update({weight: None for weight in peer._live if weight in self._sharded})
        hidden = [weight for weight in candidates if weight.cached is not None]
        if hidden:
            self._count_as_live(hidden)
            revealed = self._gatherer.reveal(hidden)
            if self._keeps_all or self._starting is not BACKWARD:
                self._gatherer.drop_if_stale(revealed, self._sizes.scratch)

    def _choose_kept(self) -> Collection[ShardedParam]:
        if self._keeps_all or self._plan is None or not self._sizes.max_kept or not self.is_generating():
            return ()
        kept = self._plan.worth_keeping(self._sizes.max_kept, self._sizes.max_live)
        # Ranks may differ in their grad mode, and have to keep the same weights.
        if kept and self._gatherer.rank_check.is_true_anywhere(torch.is_grad_enabled()):
            return ()
        return kept

    def _stop_keeping(self) -> None:
        self._kept = ()
        self._calls_in_a_row = 0
        self._free_unwanted(self._live)

    def _free_unwanted(self, weights: Iterable[ShardedParam]) -> None:
        if self._keeps_all:
            return
        last_use, following = self._wanted_soon()
        to_free = []
        for weight in _idle(weights):
            if weight in self._kept or weight in following or last_use.get(weight, -1) >= self._cursor:
                continue
            if weight in self._live:
                self._forget(weight)
            if weight.parameter.ds_status is not NOT_AVAILABLE or weight.cached is not None:
                to_free.append(weight)
        if to_free:
            self._gatherer.free(to_free)

    def _wanted_soon(self) -> tuple[dict[ShardedParam, int], Collection[ShardedParam]]:
        """The weights of the bucket in use, with the positions of their last uses, and those of the next bucket."""
        bucket = self._bucket
        if bucket is None or not self._sizes.prefetches:
            return {}, ()
        if bucket.following is None:
            return bucket.weights, () if self._first_in_backward is None else self._first_in_backward.weights
        both_fit = bucket.size + bucket.following.size <= self._sizes.max_live
        return bucket.weights, bucket.following.weights if both_fit else ()


def _idle(weights: Iterable[ShardedParam]) -> list[ShardedParam]:
    """Those that neither a call, nor the user, nor their persistence holds."""
    return [w for w in weights if not (w.parameter.ds_persist or w.holders or w.gathered_by_user)]
