"""Gathers and frees weights. What to gather, and when, is the prefetcher's decision."""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from zero3_ckpt._compat.torch_internals import outside_modes, profiler_range
from zero3_ckpt._core.gathers.all_gather import AllGather, DeepSpeedAllGather, PlainAllGather
from zero3_ckpt._core.gathers.swap_buffers import SwapBuffers
from zero3_ckpt._core.param import AVAILABLE, ShardedParam, in_batches, missing
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.self_check.weights import WeightCheck
from zero3_ckpt._core.streams import Streams

_EXACT_BATCH = 2**24  # `gather_exactly` fills a buffer of this many elements at a time, and then copies it out.


class _InFlight:
    """An all-gather that has started. Each of its weights points here, so that any engine can wait for it."""

    def __init__(
        self,
        weights: list[ShardedParam],
        all_gather: AllGather,
        streams: Streams,
        observer: WeightCheck,
        swap_buffers: SwapBuffers | None,
    ) -> None:
        self._weights = weights
        self._all_gather = all_gather
        self._streams = streams
        self._observer = observer
        self._swap_buffers = swap_buffers
        self.is_done = False

    @outside_modes
    def wait(self) -> None:
        weights = self._weights
        self.is_done = True
        try:
            with profiler_range(f"zero3_ckpt::copy_out {weights[0].name}"):
                self._all_gather.finish()
            self._observer.gathered(weights)
            if self._swap_buffers is not None:
                self._swap_buffers.release(weights)
        except BaseException:
            _to_sharded(weights)
            raise
        finally:
            del self._all_gather  # This frees its buffer.
        self._streams.weights_written(weights)


class Gatherer:
    """Starts one model's all-gathers, waits for them, and frees what they gathered.

    `start` and `gather_exactly` need every rank, so the training path reaches them through `Collectives`.
    """

    def __init__(
        self,
        streams: Streams,
        rank_check: RankCheck,
        observer: WeightCheck,
        swapper: Any = None,
        quantizes: bool = False,
        singly: bool = False,
    ) -> None:
        """`swapper` is DeepSpeed's, for shards on NVMe. `quantizes` and `singly` are its options for all gathers."""
        self.streams = streams
        self.rank_check = rank_check
        self.observer = observer
        self.quantizes = quantizes
        self._singly = singly
        self._swap_buffers = None if swapper is None else SwapBuffers(swapper)
        self._started: list[_InFlight] = []

    def read_ahead(self, weights: list[ShardedParam]) -> list[ShardedParam]:
        """Starts to read shards that are on NVMe, and returns the weights whose shards are or will be in memory."""
        return weights if self._swap_buffers is None else self._swap_buffers.read_ahead(weights)

    @outside_modes
    def start(self, weights: list[ShardedParam], are_prepared: bool = False) -> None:
        """Starts one all-gather, or one for each kind where dtypes, groups or layouts differ."""
        weights = sorted(weights, key=operator.attrgetter("index"))
        self.rank_check.note(Collective.ALL_GATHER, weights)
        self.streams.wait_for_shards()
        self._started = [gather for gather in self._started if not gather.is_done]
        batches: dict[Hashable, list[ShardedParam]] = defaultdict(list)
        for weight in weights:
            if not are_prepared:
                weight.prepare_for_gather()
            batches[self._kind_of(weight)].append(weight)
        for batch in batches.values():
            self._start_batch(batch)

    def wait(self, weights: Sequence[ShardedParam]) -> None:
        """Makes weights that are gathered or in flight ready for the current stream."""
        for weight in weights:
            if weight.gather is not None:
                weight.gather.wait()
        self.streams.use(weights)

    def wait_for_all(self) -> None:
        for gather in self._started:
            if not gather.is_done:
                gather.wait()
        self._started = []
        if self._swap_buffers is not None:
            self._swap_buffers.drop_unused()

    @outside_modes
    def gather_exactly(self, weights: Iterable[ShardedParam]) -> None:
        """Gathers for readers that are no call, and may be on any stream. Nothing is rounded on the way."""
        absent = missing(weights)
        plain = []
        for weight in absent:
            weight.prepare_for_gather()
            if weight.is_plain and not self.quantizes:
                plain.append(weight)
                continue
            self.rank_check.note(Collective.ALL_GATHER, [weight])
            self.streams.wait_for_shards()
            weight.gather_in_deepspeed()
            self.observer.gathered([weight])
            if self._swap_buffers is not None:
                self._swap_buffers.release([weight])
        for batch in in_batches(plain, _EXACT_BATCH):
            self.start(batch, are_prepared=True)
            self.wait(batch)
        if absent:
            self.streams.synchronize()

    @outside_modes
    def free(self, weights: Iterable[ShardedParam]) -> None:
        """Frees weights that nothing holds, whether they are gathered, in flight or cached."""
        for weight in weights:
            parameter = weight.parameter
            if weight.gather is not None:
                self.wait([weight])
            if parameter.ds_status is not AVAILABLE or parameter.is_external_param:
                weight.drop_cached()
            elif parameter.ds_zero_param_process_group is None:
                weight.to_sharded()
            else:
                self.streams.use([weight])
                parameter.partition()  # Where hpZ is left to DeepSpeed, this makes its secondary shard.

    @outside_modes
    def free_even_if_held(self, weights: Iterable[ShardedParam]) -> None:
        """This also skips what `free` does for a special layout."""
        _to_sharded(weights)

    @outside_modes
    def hide(self, weights: list[ShardedParam]) -> None:
        """Keeps gathered weights for a later call, and makes them look released. See [Note: the cache]."""
        for weight in weights:
            weight.hide()

    @outside_modes
    def reveal(self, weights: Iterable[ShardedParam]) -> list[ShardedParam]:
        """Makes hidden weights available again, and returns those that still had their cached copy."""
        return [weight for weight in weights if weight.reveal()]

    def _kind_of(self, weight: ShardedParam) -> Hashable:
        """Weights of one kind can share an all-gather."""
        parameter = weight.parameter
        # Quantized shards have scales of their own, which some releases mix up in a joint gather.
        if self._singly or weight.ranks == 1 or (not weight.is_plain and weight.is_quantized()):
            return weight
        return weight.is_plain, parameter.ds_tensor.dtype, parameter.ds_secondary_tensor is None, weight.group

    def _start_batch(self, batch: list[ShardedParam]) -> None:
        first = batch[0]
        try:
            with profiler_range(f"zero3_ckpt::all_gather {first.name}"):
                if first.is_plain and not self.quantizes:
                    all_gather = self._plain_all_gather(batch)
                else:
                    all_gather = DeepSpeedAllGather(batch, self.streams, self.quantizes or first.is_quantized())
        except BaseException:
            _to_sharded(batch)  # DeepSpeed marks them as in flight before it allocates.
            raise
        if self._swap_buffers is not None:
            self._swap_buffers.gather_started(batch)
        gather = _InFlight(batch, all_gather, self.streams, self.observer, self._swap_buffers)
        self._started.append(gather)
        for weight in batch:
            weight.to_in_flight(gather)

    def _plain_all_gather(self, batch: list[ShardedParam]) -> AllGather:
        return PlainAllGather(batch, self.streams)


def _to_sharded(weights: Iterable[ShardedParam]) -> None:
    for weight in weights:
        weight.to_sharded()
