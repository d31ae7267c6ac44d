"""Decides, with the other ranks, how much one model may keep gathered, and whether what it has kept is still right.

[Note: the cache]
Between calls, a weight that is kept looks released: it is empty and NOT_AVAILABLE, and its `ShardedParam` has the data.
So code that gathers only what is missing does gather it.

The user's code may also write to a shard, as an average of two models does. So a pass begins with a *check*. Each rank
compares the shards that may have changed with its slices of the kept weights, and looks at its device's memory. In one
small all-reduce, for which the host waits, all ranks then drop what is stale on any, and take the smallest room.
See [Note: watched shards] and [Note: the device's memory].

Two kinds of pass have no all-reduce:

1. The backward of a model that is not kept whole, because a wait there would leave the network idle in every step. It
   reads the kept weights as its forward read them, and the next forward compares them.
2. A forward of a *settled* model, which is one that a forward has left whole, and that has had a backward. Stock needs
   no other rank for such a call, so ranks may make different numbers of them. A rank asks the others for a check only
   if it has written to a shard, or if it is about to train and may lack the memory.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from zero3_ckpt import _log
from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import watched_shards
from zero3_ckpt._core.gathers import stale
from zero3_ckpt._core.gathers.device_memory import DeviceMemory
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.gathers.inputs import LargestInputs
from zero3_ckpt._core.param import ShardedParam, size_of
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._errors import RankMismatchError

_SHARES = 32  # The room is granted in this many parts, so that a small change in memory does not change the plan.


class Cache:
    """Owns one model's `limit`, and the check at the start of its passes. Its `Prefetcher` does the keeping."""

    def __init__(
        self,
        model: nn.Module,
        weights: Sequence[ShardedParam],
        sizes: Sizes,
        gatherer: Gatherer,
        memory: DeviceMemory,
        optimizer: Any = None,
    ) -> None:
        sharded = [weight for weight in weights if not weight.parameter.ds_persist]
        self._model = model
        self._sizes = sizes
        self._gatherer = gatherer
        self._optimizer = optimizer
        self._size = size_of(sharded)
        self._bytes_each = sum(w.size * w.parameter.ds_tensor.itemsize for w in sharded) / max(1, self._size)
        # Stock measures the distance from a weight's use in forward to that in backward, without the first module.
        distance = 2 * (self._size - max((weight.size for weight in sharded), default=0))
        self._is_whole_on_stock = self._size <= sizes.max_live and max(self._size, distance) <= sizes.reuse_distance
        self.is_on = bool(sharded) and (sizes.max_kept > 0 or self._is_whole_on_stock)
        # `_access/` replaces this. It returns False if some rank is not going to come for the same purpose.
        self.all_ranks_come: Callable[[str], bool] = lambda purpose: True

        # These are the same on all ranks.
        self.limit = 0  # What the device has room for of `Sizes.max_kept`.
        self.holds_whole = False
        self.is_settled = False

        self.live_size = 0  # The elements that the prefetcher has gathered.
        self._mode_in_backward: bool | None = None  # The model's `training` in its last backward.
        self._is_training = False  # A backward and a step may follow the running forward.
        self._called = model  # The outermost module of the latest forward.
        self._is_first_call = True
        self._training_inputs = LargestInputs()
        self._evaluation_inputs = LargestInputs()
        self._growth = 1.0  # How many times the memory of any step the running evaluation may need.
        self._flat_versions: list[int] = []
        self._logged_share: int | None = None
        self._memory = memory
        if optimizer is not None and not self.is_on:
            self._memory.expect_growth(math.inf)  # It makes no check that could take back other engines' caches.
        watched_shards.count_own_users(weight.parameter.ds_tensor for weight in sharded if weight.trained_by)

    def bytes_wanted(self) -> float:
        return min(self._size, self._sizes.max_kept) * self._bytes_each

    def bytes_in_use(self) -> float:
        return self.live_size * self._bytes_each

    def is_relied_on(self) -> bool:
        """Whether stock would have the model whole now. A rank may then call it alone, so it has to stay."""
        return self.is_settled and self._is_whole_on_stock

    # What the model does

    def forward_begins(self, module: nn.Module, inputs: Any, has_backward: bool) -> None:
        self._called = module
        is_in_training_mode = self._mode_in_backward in (None, self._model.training)
        self._is_training = has_backward and self._optimizer is not None and is_in_training_mode
        self._growth = 1.0
        if not self._is_measuring() or (self.is_settled and not self._is_training):
            return
        if self._is_training:
            self._memory.expect_growth(self._training_inputs.growth(module, inputs))
        else:
            self._growth = self._evaluation_inputs.growth(module, inputs)

    def forward_ended(self) -> None:
        """Follows a forward that all ranks have made."""
        self.is_settled = self.holds_whole and self._mode_in_backward is not None

    def backward_begins(self) -> None:
        self._mode_in_backward = self._model.training
        self._is_training = self._optimizer is not None
        self._growth = 1.0
        self.is_settled = False
        if self._is_measuring():
            self._memory.backward_begins()

    def doubt(self, kept: Collection[ShardedParam]) -> None:
        """Some engine has had a backward or a step, so the next check compares all. See [Note: watched shards]."""
        # Only a settled model needs the classes, and they would be in the way of an optimizer or a compiler.
        forget = watched_shards.note_use if self.is_settled else watched_shards.stop_watching
        for weight in kept:
            forget(weight.parameter.ds_tensor)
        for flat in self._flat_buffers():
            watched_shards.stop_watching(flat)
        self._flat_versions = []

    def step_begins(self) -> None:
        if self._is_measuring():
            self._memory.step_begins()

    def step_ended(self) -> None:
        if self._is_measuring():
            self._memory.step_ended()

    def _is_measuring(self) -> bool:
        return self.is_on or self._memory.is_wanted()

    # The check

    @outside_modes
    def check(self, kept: Collection[ShardedParam], is_backward: bool) -> int | None:
        """Drops the kept weights if any is stale. Returns the share that all ranks have room for, if it asked them."""
        is_stale, has_written = self._compare_with_shards(kept)
        if self.is_settled and not self._meets_other_ranks(is_stale, has_written):
            return None

        which = hash(frozenset(weight.index for weight in kept)) % 2**62  # One rank alone may have dropped some.
        kind = Collective.BACKWARD_CACHE_CHECK if is_backward else Collective.CACHE_CHECK
        is_stale_anywhere, highest, lowest_negated, share_negated, any_follows_share = self._gatherer.rank_check.agree(
            is_stale, which, -which, -self._own_share(), not self._evaluates_whole(), logged_as=kind
        )
        self._gatherer.streams.wait_if_first_collective()
        if is_stale_anywhere or highest != -lowest_negated:
            self._gatherer.free_even_if_held(kept)
        share = -share_negated
        self.limit = self._limit_for(share)
        self.holds_whole = self._size <= self.limit or not any_follows_share
        self._log_room(share)
        self._is_first_call = False
        return share

    def unsettle_if_all_come(self, purpose: str = "call") -> bool:
        """If this returns True, every rank's next check has its all-reduce."""
        self.is_settled = not self.all_ranks_come(purpose)
        return not self.is_settled

    def shrink_to(self, share: int) -> bool:
        """Follows another engine's check. Returns whether this one has kept more than the device has room for."""
        limit = self._limit_for(share)
        if self.is_relied_on() or not (limit < self.limit or (self.holds_whole and limit < self._size)):
            return False
        self.limit = limit
        self.holds_whole = self.is_settled = False
        return True

    def _compare_with_shards(self, kept: Collection[ShardedParam]) -> tuple[bool, bool]:
        """Returns whether a shard on this rank has changed, and whether a version shows that one was written to."""
        flats = self._flat_buffers() if any(weight.trained_by for weight in kept) else []
        versions = [flat._version for flat in flats]
        is_flat_written = bool(versions and self._flat_versions) and versions != self._flat_versions
        has_written = is_flat_written or any(map(ShardedParam.is_shard_written, kept))
        self._flat_versions = versions
        if has_written or not all(map(watched_shards.is_untouched, flats)):
            suspects = list(kept)
        else:
            suspects = [weight for weight in kept if not watched_shards.is_untouched(weight.parameter.ds_tensor)]
        if self._differs_from_shards(suspects):
            return True, has_written
        for flat in flats:
            watched_shards.watch_flat_buffer(flat)
        return False, has_written

    def _flat_buffers(self) -> list[Tensor]:
        optimizer = self._optimizer
        if optimizer is None:
            return []
        flats = [*optimizer.fp16_partitioned_groups_flat, *optimizer.fp32_partitioned_groups_flat]
        return [flat for flat in flats if flat is not None]

    def _differs_from_shards(self, weights: list[ShardedParam]) -> bool:
        if not weights:
            return False
        self._gatherer.streams.wait_for_shards()
        self._gatherer.wait(self._gatherer.reveal(weights))
        if stale.is_stale(weights, self._sizes.scratch):
            return True
        for weight in weights:
            watched_shards.note_comparison(weight.parameter.ds_tensor)
        return False

    def _meets_other_ranks(self, is_stale: bool, has_written: bool) -> bool:
        """A write that left this rank's shard as it was may have changed another's, so that rank comes too."""
        # Where stock has only a part of the model, all ranks come, in case one of them has a long batch.
        needs_room = self._is_training and (not self._is_whole_on_stock or self.limit < self._size)
        lacks_room = self._is_training and self._limit_for(self._own_share()) < self._size
        if not (is_stale or has_written or needs_room or lacks_room):
            return False
        if self.unsettle_if_all_come(self._training_purpose() if needs_room else "call"):
            return True
        if is_stale:
            raise RankMismatchError(
                f"This rank wrote to a shard (`ds_tensor`) of {type(self._model).__name__} and then called it, and "
                "another rank did not do both. The model stays gathered between calls, so that rank may have used the "
                "old values. Write on every rank, and then call the model on every rank. Or call "
                "`engine.empty_partition_cache()` on every rank after the write."
            )
        return False

    def _training_purpose(self) -> str:
        """Names the module, since a rank that calls it without gradients skips this meeting and asks for the next."""
        name = next((name for name, module in module_tree.named_modules(self._model) if module is self._called), "")
        return f"train the module {name} of" if name else "train"

    def _evaluates_whole(self) -> bool:
        """Where stock keeps the whole model for an evaluation, ranks may rely on that, so it is kept here too."""
        is_evaluation = not self._is_training and self._mode_in_backward is not None
        size = (self._size + self._sizes.gather_bucket) * self._bytes_each  # A gather needs a buffer too.
        return is_evaluation and self._is_whole_on_stock and self._memory.could_train_with(size)

    def _own_share(self) -> int:
        if not self.is_on:
            return _SHARES
        self._memory.measure()
        return math.floor(_SHARES * self._memory.share(self, self._growth))

    def _limit_for(self, share: int) -> int:
        most = self._sizes.max_kept
        return most if share == _SHARES else min(most, self._size) * share // _SHARES

    def _log_room(self, share: int) -> None:
        """It speaks once, and a second time if a cache that had all it wanted has to give memory back."""
        memory = self._memory
        is_news = self._logged_share is None or share < self._logged_share == _SHARES
        if not is_news or not self.bytes_wanted() or self._is_first_call or not memory.is_measured():
            return
        self._logged_share = share
        if dist.get_rank() != self._gatherer.rank_check.ranks[0]:
            return
        reason = "which is all that its limits allow"
        if share < _SHARES:
            reason = (
                f"of the {_mib(self.bytes_wanted())} that its limits allow, because the fullest rank has to leave room "
                "for longer batches"
            )
        granted = self.bytes_wanted() * share / _SHARES
        _log.info(
            f"zero3_ckpt: the cache of {type(self._model).__name__} gets {_mib(granted)}, {reason}. Without a cache "
            f"this rank needs up to {_mib(memory.held + memory.transient)}, and its device has {_mib(memory.capacity)}."
        )


def _mib(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB"
