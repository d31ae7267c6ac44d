"""Gathers weights with and ahead of each call, and keeps them after it, as the plan says.

[Note: prefetching]
The prefetcher records the weights that calls acquire, and expects the same order in the next step. On entering a bucket
of that record, which is about one block, it starts the all-gather for the next bucket, and for later ones if the plan
has room. See [Note: the limits as a cache]. A wrong prediction costs only traffic: a weight that is missing is gathered
on demand, and one that was passed over is released. All ranks mispredict alike, so no collective is needed to recover.

Whatever stays gathered is hidden from the end of a pass until a call acquires it. A settled model's call is not
recorded for as long as it finds its weights kept, because one rank may make it alone. See [Note: the cache].
"""

from collections.abc import Collection, Iterable, Sequence

from zero3_ckpt._core.collectives import Collectives
from zero3_ckpt._core.gathers.cache import Cache
from zero3_ckpt._core.gathers.history import History, Prediction
from zero3_ckpt._core.gathers.plan import Slot
from zero3_ckpt._core.gathers.record import BACKWARD, RETURN, Use
from zero3_ckpt._core.param import AVAILABLE, NOT_AVAILABLE, ShardedParam, missing, size_of
from zero3_ckpt._core.sizes import Sizes

_MOST_USES_IN_A_PASS = 2**16  # This bounds the record of a loop that calls ever new modules directly.
# Two calls in a row are a reference and a policy, or two towers. From this many on, it may be generation.
_CALLS_IN_A_GENERATION = 3


class Prefetcher:
    """Owns the gathered weights of one model. Calls `acquire` and `release` them here, in forward and in backward."""

    def __init__(
        self,
        collectives: Collectives,
        cache: Cache,
        sizes: Sizes,
        weights: Iterable[ShardedParam],
        siblings: Sequence["Prefetcher"],
    ) -> None:
        """`siblings` has the prefetchers of all engines on these ranks. Their models may share weights."""
        self._collectives = collectives
        self._gatherer = collectives.gatherer
        self._sizes = sizes
        self._siblings = siblings
        self._sharded = {weight for weight in weights if not weight.parameter.ds_persist}
        self.cache = cache
        self.history: History[ShardedParam] = History(sizes)
        self._live: dict[ShardedParam, None] = {}  # The gathered weights that it has to hide or free.
        # What was kept when control last returned. This list stays the same on all ranks even if one of them drops the
        # data, and the check at the start of the next forward then has the others drop theirs.
        self._hidden: list[ShardedParam] = []
        self._calls_in_a_row = 0

        # The running pass.
        self._starting: object = None  # The outermost module or BACKWARD, until the record of the pass begins.
        self._is_unchecked = False  # It has yet to acquire a sharded weight.
        self._kinds: dict[object, None] = {}  # The outermost modules of this pass.
        self._uses: list[Use[ShardedParam]] = []
        self._prediction: Prediction[ShardedParam] | None = None
        self._cursor = 0  # The position in the expected pass of the use that should come next.
        self._slot: Slot[ShardedParam] | None = None

    def begin(self, kind: object) -> None:
        """Control leaves the user's code. A call that gathers nothing leaves no trace, so one rank may make it."""
        self._starting = kind
        self._is_unchecked = True

    def pause(self) -> None:
        """Control returns to the user's code, which must find no weight in flight, and none that is kept."""
        is_recorded = self._starting is None and bool(self._uses)
        has_acquired = is_recorded or (self._starting is not None and not self._is_unchecked)
        self._starting = None
        self._is_unchecked = False
        if is_recorded and not self._follow(RETURN):
            self._free_unwanted(self._live)
        self._gatherer.wait_for_all()
        if not self._collectives.ranks_call_alike:
            # Nothing is kept, so that code which gathers only what is missing asks for the same on every rank.
            self.release_all()
            return
        if has_acquired:
            gathered = _idle([weight for weight in self._live if weight.parameter.ds_status is AVAILABLE])
            self._gatherer.hide([weight for weight in gathered if not weight.parameter.is_external_param])
        if is_recorded:
            self._hidden = [weight for weight in self._live if weight.cached is not None]
            if BACKWARD in self._kinds:
                self._end_pass()
                for sibling in self._siblings:
                    sibling.cache.doubt(sibling._hidden)
            else:
                self.cache.forward_ended()

    def pause_after_failure(self) -> None:
        """Follows a forward that raised. It may have done so on this rank alone, after its last gather.

        So the pass is recorded, as on the ranks that finished it. Unless the plan shows that it had got all of its
        weights, their memory is freed, and the other ranks drop their copies in the next check. A settled model has no
        such check, so it keeps its weights.
        """
        if not self._collectives.ranks_call_alike:
            self.abort_pass()
            return
        has_all_weights = self._prediction is not None and not any(self._prediction.expected.uses[self._cursor :])
        self.pause()
        if not (has_all_weights or self.cache.is_settled):
            self._free(_idle(self._live))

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
            self._gather_for(use)
        self._gatherer.wait(weights)
        ShardedParam.lend(weights)
        if self._starting is None:
            self._gatherer.observer.acquired(use)

    def release(self, holder: object, weights: Collection[ShardedParam]) -> None:
        for weight in weights:
            weight.holders.discard(holder)
            if not (weight.holders or weight.running_passes or weight.gathered_by_user):
                weight.take_back()
        self._free_unwanted(weights)
        if self._starting is None:
            self._gatherer.observer.released(weights)
        else:
            self._gatherer.observer.used_alone(weights)

    def is_generating(self) -> bool:
        return self._calls_in_a_row >= _CALLS_IN_A_GENERATION

    def make_way(self) -> None:
        """The user's code on every rank is about to need much memory."""
        if not self.cache.is_relied_on():
            self._free(_idle(self._live))

    def before_update(self, updated: Collection[ShardedParam], ends_cycle: bool) -> None:
        """An optimizer on these ranks is about to change these weights. Others stay, if the plan keeps them."""
        self._end_pass()
        self._free(_idle([weight for weight in self._live if weight in updated]))
        self._hidden = [weight for weight in self._hidden if weight not in updated]
        self.cache.doubt(self._hidden)
        self._calls_in_a_row = 0
        if ends_cycle:
            self.history.step_ended()

    def release_all(self) -> None:
        """Ends the pass, and frees all that was kept or gathered ahead."""
        self._end_pass()
        self._calls_in_a_row = 0
        self.cache.is_settled = False
        self._free(_idle(self._live))
        self._gatherer.wait_for_all()

    def abort_pass(self) -> None:
        """Follows an exception. It frees everything, and learns nothing from the pass."""
        self._uses = []
        self.release_all()

    # Following the plan

    def _gather_for(self, use: Use[ShardedParam]) -> None:
        if self._is_unchecked:
            self._is_unchecked = False
            self._check_kept()
        needed = missing(use)
        if hidden := [weight for weight in needed if weight in self._live]:
            self._gatherer.reveal(hidden)
            needed = missing(needed)
        if self._starting is not None and self.cache.is_settled and not needed:
            return
        is_new_pass = self._starting is not None and self._start_pass()
        earlier_slot = self._slot
        if not self._follow(use) or is_new_pass:
            self._free_unwanted(self._live)
        slot = self._slot
        if needed:
            self._gather([*needed, *self._rest_of_bucket(use)], is_optional=False)
        if not self._live.keys() >= set(use):
            self._count_as_live([weight for weight in use if weight not in self._live])  # Another engine gathered them.
        if slot is not None and slot is not earlier_slot:
            self._gather_ahead(slot, use)

    def _gather_ahead(self, slot: Slot[ShardedParam], use: Use[ShardedParam]) -> None:
        """With room to spare, this starts before the use's own weights are copied out, so the network is never idle."""
        if self.cache.limit < self._sizes.gather_bucket:
            if slot.bucket.size > self._sizes.large_scope:
                return  # An embedding or a head alone takes more memory than two blocks.
            self._gatherer.wait(use)  # This frees their buffer, which would otherwise be a third block.
        if slot.following is not None:
            self._gather(self._gatherer.read_ahead(self._absent(slot.following.weights)), is_optional=False)
        for weights in slot.early:
            self._gather(self._gatherer.read_ahead(self._absent(weights)), is_optional=True)

    def _check_kept(self) -> None:
        """This includes what another engine has kept of the weights that the two share."""
        cache = self.cache
        is_backward = self._starting is BACKWARD
        if is_backward:
            cache.backward_begins()
            self._calls_in_a_row = 0
        elif not self._kinds or self._starting in self._kinds:
            self._calls_in_a_row += 1
        others = [sibling for sibling in self._siblings if sibling is not self]
        shared = {weight: None for other in others for weight in other._hidden if weight in self._sharded}
        self._count_as_live([weight for weight in shared if weight not in self._live])
        if cache.holds_whole or (not is_backward and (cache.is_on or self._hidden or shared)):
            share = cache.check([weight for weight in self._live if weight.cached is not None], is_backward)
            if share is not None:
                for other in others:
                    other._shrink_to(share)
        # These were stale, or the user's code or an optimizer has partitioned them.
        self._forget(self._absent(self._live))

    def _shrink_to(self, share: int) -> None:
        if self.cache.shrink_to(share):
            self._free(_idle(self._live))

    def _start_pass(self) -> bool:
        """Returns False for a module that the loop calls directly after an engine call, which extends that pass."""
        kind = self._starting
        self._starting = None
        if 0 < len(self._uses) < _MOST_USES_IN_A_PASS and kind is not BACKWARD and kind not in self._kinds:
            self._kinds[kind] = None
            return False
        self._end_pass()
        self._kinds = {kind: None}
        self.history.set_max_kept(self.cache.limit)
        self._prediction = self.history.predict(kind) if self._sizes.prefetches else None
        return True

    def _end_pass(self) -> None:
        if self._uses and self._kinds:
            self.history.record(next(iter(self._kinds)), self._uses)
        self._starting = None
        self._is_unchecked = False
        self._kinds = {}
        self._uses = []
        self._prediction = None
        self._cursor = 0
        self._slot = None

    def _follow(self, use: Use[ShardedParam]) -> bool:
        """Records a use and moves through the plan. Returns whether it was the expected one."""
        self._uses.append(use)
        if self._prediction is None:
            return True
        prediction = self._prediction
        expected = prediction.expected
        position = self._cursor
        is_expected = position < len(expected.uses) and expected.uses[position] == use
        if not is_expected:
            found = expected.find(use, position)
            if found is None:
                return False
            position = found
        self._cursor = position + 1
        self._slot = prediction.plan.slots[prediction.first_slot + expected.bucket_indices[position]]
        return is_expected

    def _rest_of_bucket(self, use: Use[ShardedParam]) -> list[ShardedParam]:
        if self._slot is None:
            return []
        last_use = self._slot.bucket.weights
        in_use = set(use)
        rest = [weight for weight in last_use if weight not in in_use and last_use[weight] >= self._cursor]
        return self._gatherer.read_ahead(self._absent(rest))

    # Gathering and freeing

    def _gather(self, weights: list[ShardedParam], is_optional: bool) -> None:
        """Calls may hold more than the plan knows of. Then an optional gather is left out, and another makes room."""
        if not weights:
            return
        new = [weight for weight in weights if weight not in self._live]
        excess = self.cache.live_size + size_of(new) - self._sizes.max_live
        if excess > 0:
            if is_optional:
                return
            self._make_room(excess)
        self._count_as_live(new)
        self._collectives.start_gather(weights)

    def _make_room(self, elements: int) -> None:
        """Frees idle weights, starting with those that are needed last. The bucket in use and the next one stay."""
        slot = self._slot
        if self._prediction is None or slot is None:
            return
        plan = self._prediction.plan
        following = () if slot.following is None else slot.following.weights
        spare = [w for w in _idle(self._live) if w not in slot.bucket.weights and w not in following]
        spare.sort(key=lambda weight: plan.slots_until_use(weight, slot))
        evicted = []
        while spare and elements > 0:
            evicted.append(spare.pop())
            elements -= evicted[-1].size
        self._free(evicted)

    def _count_as_live(self, new: list[ShardedParam]) -> None:
        self.cache.live_size += size_of(new)
        self._live.update(dict.fromkeys(new))

    def _absent(self, weights: Iterable[ShardedParam]) -> list[ShardedParam]:
        """Those that have to be gathered. A hidden copy counts only if this pass's check has covered it."""
        return [
            weight
            for weight in weights
            if weight.parameter.ds_status is NOT_AVAILABLE and (weight.cached is None or weight not in self._live)
        ]

    def _free_unwanted(self, weights: Iterable[ShardedParam]) -> None:
        """A model that is kept whole is freed only by a backward, and only where the plan says so."""
        holds_whole = self.cache.holds_whole
        if holds_whole and BACKWARD not in self._kinds:
            if not self._sizes.prefetches:
                # As on stock, a forward may still write to the shards of a momentum encoder and then call it.
                self._free([weight for weight in _idle(weights) if weight not in self.history.used_by_backward()])
            return
        idle = _idle(weights)
        slot = self._slot
        if self._prediction is None or slot is None:
            self._free([] if holds_whole else idle)
            return
        plan = self._prediction.plan
        last_use = slot.bucket.weights
        unwanted = []
        for weight in idle:
            if weight in last_use:
                stays = weight in slot.kept or last_use[weight] >= self._cursor
            else:
                stays = plan.is_gathered(weight, slot) if plan.has(weight) else holds_whole
            if not stays:
                unwanted.append(weight)
        self._free(unwanted)

    def _free(self, weights: list[ShardedParam]) -> None:
        if weights:
            self._forget(weights)
            self._gatherer.free(weights)

    def _forget(self, weights: list[ShardedParam]) -> None:
        known = self._live.keys() & weights
        self.cache.live_size -= size_of(known)
        for weight in known:
            del self._live[weight]


def _idle(weights: Iterable[ShardedParam]) -> list[ShardedParam]:
    """Those that neither a call, nor the user, nor their persistence holds."""
    return [w for w in weights if not (w.parameter.ds_persist or w.holders or w.gathered_by_user)]
