"""Keeps gathers from using a secondary shard that is older than the shards.

[Note: secondary shards]
A secondary shard is a cache, and a write through `ds_tensor.data` on one rank leaves no trace but the values. So before
a gather uses one, each rank compares its own row of it with its shard. All ranks drop those that differ on any rank.
That takes a small all-reduce, for which the host waits.

A wait at every gather would leave the network idle. So the first gather of a forward or a backward checks all weights
that are sharded at that moment. The result holds until the weight is gathered, after which a call may edit it, or until
control returns to the user's code.

That would miss a forward which writes to the shard of a module that it calls later. So each gather is also checked by
itself in the first steps, and again whenever a check has found a change. A write that is missed all the same takes
effect from the next forward or backward.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.gathers.all_gather import AllGather
from zero3_ckpt._core.gathers.gatherer import Gatherer
from zero3_ckpt._core.hpz.all_gather import TwoLevelAllGather
from zero3_ckpt._core.hpz.nodes import Nodes
from zero3_ckpt._core.param import ShardedParam, in_batches, missing
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.self_check.weights import WeightCheck
from zero3_ckpt._core.sizes import Sizes
from zero3_ckpt._core.streams import Streams

# Each gather is checked by itself for this many optimizer steps, or for this many forwards and backwards if that is
# sooner, as it is in generation.
_WARY_STEPS = 2
_WARY_PASSES = 64


class TwoLevelGatherer(Gatherer):
    """A `Gatherer` that sends in two levels, and decides when the secondary shards of one model are dropped."""

    def __init__(
        self,
        streams: Streams,
        rank_check: RankCheck,
        observer: WeightCheck,
        nodes: Nodes,
        weights: Sequence[ShardedParam],
        sizes: Sizes,
        singly: bool = False,
        has_uneven_ranks: bool = False,
    ) -> None:
        super().__init__(streams, rank_check, observer, singly=singly)
        self._nodes = nodes
        self._weights = weights
        self._batch_size = sizes.scratch * nodes.size  # The shards of so many elements are a small part of a block.
        # Uneven ranks hold different weights, so they could not agree on a check ahead. Without prefetch, a forward can
        # rely on each weight being read from its shards only when its module is called.
        self._checks_each_gather = has_uneven_ranks or not sizes.prefetches
        self._checked: list[ShardedParam] = []  # Those that this pass has checked ahead of their gathers.
        self._become_wary()

    @outside_modes
    def start(self, weights: list[ShardedParam], are_prepared: bool = False) -> None:
        reused = [weight for weight in weights if weight.hpz.secondary is not None]
        if reused and self._checks_each_gather:
            self._drop_stale(reused)
        elif not all([weight.hpz.is_checked for weight in reused]):
            self._check_ahead(reused)
        elif reused and self._is_wary():
            self._drop_stale(reused)
        super().start(weights, are_prepared)

    def gather_exactly(self, weights: Iterable[ShardedParam]) -> None:
        """This may be outside any pass, where the user's code can write to a shard at any time."""
        checks_each_gather = self._checks_each_gather
        self._checks_each_gather = True
        try:
            super().gather_exactly(weights)
        finally:
            self._checks_each_gather = checks_each_gather

    def wait_for_all(self) -> None:
        """This precedes every return to the user's code, so the checks of the pass expire here."""
        if self._checked:
            self._wary_passes -= 1
        for weight in self._checked:
            weight.hpz.is_checked = False
        self._checked = []
        super().wait_for_all()

    def drop_secondaries(self, weights: Iterable[ShardedParam]) -> None:
        """Every rank has to drop the same ones."""
        self.streams.synchronize()  # Any stream may have read them last.
        for weight in weights:
            weight.hpz.secondary = None

    def _plain_all_gather(self, batch: list[ShardedParam]) -> AllGather:
        if batch[0].ranks != self._nodes.count * self._nodes.size:
            return super()._plain_all_gather(batch)  # It was added to the model later, and is sharded in another way.
        return TwoLevelAllGather(batch, self.streams, self._nodes)

    def _become_wary(self) -> None:
        self._wary_until_step = self.rank_check.log.steps + _WARY_STEPS
        self._wary_passes = _WARY_PASSES

    def _is_wary(self) -> bool:
        return self._wary_passes > 0 and self.rank_check.log.steps < self._wary_until_step

    def _check_ahead(self, wanted: list[ShardedParam]) -> None:
        """Checks these, and every other weight that no call can edit without gathering it first."""
        unchecked = dict.fromkeys(wanted)
        for weight in missing(self._weights):
            if weight.hpz.secondary is not None and weight.cached is None and not weight.hpz.is_checked:
                unchecked[weight] = None
        self._drop_stale(list(unchecked))
        for weight in unchecked:
            weight.hpz.is_checked = True
        self._checked.extend(unchecked)

    def _drop_stale(self, weights: list[ShardedParam]) -> None:
        """Drops the secondary shards of those weights whose shard has changed on any rank."""
        weights = sorted(weights, key=lambda weight: weight.index)
        self.rank_check.note(Collective.CACHE_CHECK, weights)
        self.streams.wait_for_shards()
        by_kind = defaultdict(list)
        for weight in weights:
            shard = weight.parameter.ds_tensor
            by_kind[shard.device, shard.dtype].append(weight)
        if not all([alike[0].has_shard_on_device() for alike in by_kind.values()]):
            self.streams.synchronize()  # The host is about to read what a stream may still be downloading.
        batches = [batch for alike in by_kind.values() for batch in in_batches(alike, self._batch_size)]
        (is_any_stale,) = self.rank_check.agree(max(self._have_changed(batches)))
        # That all-reduce shows that every rank is in the pass, so the host need not wait for a later collective.
        self.streams.wait_if_first_collective()
        if not is_any_stale:
            return
        # Only now is it worth a comparison for each weight, so that the others need not cross between nodes again.
        is_stale = self.rank_check.agree(*self._have_changed([[weight] for weight in weights]))
        self.drop_secondaries([weight for weight, is_so in zip(weights, is_stale, strict=True) if is_so])
        self._become_wary()

    def _have_changed(self, batches: list[list[ShardedParam]]) -> list[int]:
        """For each batch, 1 if a shard on this rank differs from its row in the secondary shard, and else 0."""
        device = get_accelerator().current_device_name()
        answers = [self._differs(batch).to(device, non_blocking=True) for batch in batches]
        return readback.to_python(torch.stack(answers).int())

    def _differs(self, batch: list[ShardedParam]) -> Tensor:
        shards = torch.cat([weight.parameter.ds_tensor for weight in batch])
        copies = [weight.hpz.secondary[self._nodes.index] for weight in batch if weight.hpz.secondary is not None]
        if {(copy.device, copy.dtype) for copy in copies} != {(shards.device, shards.dtype)}:
            return torch.tensor(True)  # The user's code has moved or cast a shard.
        return bits.differ(shards, torch.cat(copies))
