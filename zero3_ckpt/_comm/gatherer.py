"""Gathers and frees weights. What to gather, and when, is the schedule's decision."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator

from zero3_ckpt import _torch
from zero3_ckpt._comm import bits, cache, shards
from zero3_ckpt._comm.digest import Collective, Digest
from zero3_ckpt._comm.nvme import SwapBuffers
from zero3_ckpt._comm.observers import WeightObserver
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._weights import AVAILABLE, IN_FLIGHT, NOT_AVAILABLE, Weight, missing

_PERSISTENT_BATCH = 2**24  # A batch of this many elements is gathered into a buffer and then copied out.


class _AllGather:
    """One all-gather, into a buffer with a row for each rank. A row holds that rank's shard of every weight."""

    def __init__(self, weights: list[Weight], streams: Streams) -> None:
        self.weights, self._streams = weights, streams
        self._sizes = [weight.shard_size for weight in weights]
        self._allocated_on = streams.current()
        self._done: Any = None  # This is an event, or the collective's handle where there are no streams.
        accelerator = get_accelerator()
        shard = weights[0].parameter.ds_tensor
        is_offloaded = not accelerator.on_accelerator(shard)
        if not any(self._sizes):
            self._rows = self._new_rows()
        elif weights[0].ranks == 1 and not is_offloaded:
            self._rows = shard  # A lone rank gathers one weight at a time, and its shard is that weight.
        elif is_offloaded and not accelerator.is_pinned(shard):
            with streams.gathering_apart(reads_device=_has_shard_on_device(weights)):
                self._allocated_on = streams.current()
                self._rows = self._new_rows()
                self._send()
        else:
            self._rows = self._new_rows()
            with streams.gathering():
                self._send()

    def _new_rows(self) -> torch.Tensor:
        first, device = self.weights[0], get_accelerator().current_device_name()
        return first.parameter.ds_tensor.new_empty((first.ranks, sum(self._sizes)), device=device)

    def _send(self) -> None:
        first, streams = self.weights[0], self._streams
        row = self._rows[first.rank]
        bits.join([weight.parameter.ds_tensor for weight in self.weights], row)
        if first.ranks > 1:
            # On a GPU a synchronous collective holds up only its stream. An asynchronous one would make torch 2.6
            # hold its buffer back from the allocator, for as long as the device is behind the host.
            self._done = comm.allgather_fn(self._rows.view(-1), row, group=first.group, async_op=not streams.exist)
        if streams.exist:
            self._done = streams.event()

    def finish(self) -> None:
        if self._done is not None:
            self._done.wait()
        rows, parts = self._rows, [self._rows]
        if self._streams.current() != self._allocated_on:
            self._streams.mark_in_use([rows])
        first = self.weights[0]
        if first.parameter.ds_persist and first.ranks > 1:
            slices = rows[first.rank].clone().split_with_sizes(self._sizes)
            for weight, own in zip(self.weights, slices, strict=True):
                weight.slice_before_edits = own
        if len(self.weights) > 1:
            # Each weight gets memory of its own, so that a view which the user keeps holds nothing else.
            parts = [rows.new_empty((rows.shape[0], size)) for size in self._sizes]
            if rows.numel():  # CUDA's kernel divides by the total size.
                torch.split_with_sizes_copy(rows, self._sizes, dim=1, out=parts)
        for weight, part in zip(self.weights, parts, strict=True):
            weight.parameter.data = part.as_strided(weight.parameter.ds_shape, weight.strides)
            weight.parameter.ds_status = AVAILABLE


class _DeepSpeedsAllGather:
    """For shards that are quantized, on NVMe, doubled by hpZ, or sent in another dtype."""

    def __init__(
        self, weights: list[Weight], streams: Streams, quantize: bool, swap_buffers: SwapBuffers | None
    ) -> None:
        self.weights, self._streams = weights, streams
        self._parameters = parameters = [weight.parameter for weight in weights]
        with streams.gathering_apart(reads_device=_has_shard_on_device(weights)):
            self._done = parameters[0].all_gather_coalesced(parameters, quantize=quantize)
            if streams.exist:
                self._done.wait()  # This unpacks the weights on the side stream, and does not hold up the host.
                self._done = streams.event()
        if swap_buffers is not None:
            swap_buffers.gather_started(weights)

    def finish(self) -> None:
        self._done.wait()
        self._streams.mark_in_use(self._parameters)
        for parameter in self._parameters:
            parameter.ds_status = AVAILABLE


def _has_shard_on_device(weights: list[Weight]) -> bool:
    tensors = [tensor for w in weights for tensor in (w.parameter.ds_tensor, w.parameter.ds_secondary_tensor)]
    return any(tensor is not None and get_accelerator().on_accelerator(tensor) for tensor in tensors)


class Gatherer:
    def __init__(
        self,
        streams: Streams,
        digest: Digest,
        observer: WeightObserver,
        swapper: Any = None,
        quantizes: bool = False,
        singly: bool = False,
    ) -> None:
        self.streams, self.digest, self.observer = streams, digest, observer
        self.swap_buffers = None if swapper is None else SwapBuffers(swapper)
        self.quantizes, self._singly = quantizes, singly
        self._in_flight: dict[Any, int] = {}  # Each gather, with the thread that started it.

    def read_ahead(self, weights: list[Weight]) -> list[Weight]:
        """Starts to read shards that are on NVMe, and returns the weights whose shards are or will be in memory."""
        return weights if self.swap_buffers is None else self.swap_buffers.read_ahead(weights)

    @_torch.housekeeping
    def start(self, weights: list[Weight]) -> None:
        """Starts one all-gather, or one for each kind where dtypes, groups or layouts differ."""
        weights = sorted(weights, key=shards.index_of)
        self.digest.note(Collective.ALL_GATHER, weights)
        self.streams.wait_for_shards()
        batches: dict[tuple[Any, ...], list[Weight]] = defaultdict(list)
        for weight in weights:
            parameter = weight.parameter
            weight.forget_earlier_copy()
            # Quantized shards have scales of their own, which some releases mix up in a joint gather.
            is_quantized = shards.is_quantized(weight)
            is_alone = self._singly or is_quantized or weight.ranks == 1
            kind = (parameter.ds_tensor.dtype, parameter.ds_secondary_tensor is None, weight.group, is_alone and weight)
            batches[not self.quantizes and shards.is_plain(weight), is_quantized, kind] += [weight]
        for (is_plain, is_quantized, _), batch in batches.items():
            try:
                with _torch.profiler_range(f"zero3_ckpt::all_gather {batch[0].name}"):
                    if is_plain:
                        gather: Any = _AllGather(batch, self.streams)
                    else:
                        quantize = is_quantized or self.quantizes
                        gather = _DeepSpeedsAllGather(batch, self.streams, quantize, self.swap_buffers)
            except BaseException:
                _drop_data(batch)  # DeepSpeed marks them as in flight before it allocates.
                raise
            self._in_flight[gather] = threading.get_ident()
            for weight in batch:
                weight.gather, weight.parameter.ds_status = (self, gather), IN_FLIGHT

    def wait(self, weights: Sequence[Weight]) -> None:
        """Makes weights that are gathered or in flight ready for the current stream."""
        for weight in weights:
            if weight.gather is not None:
                starter, gather = weight.gather  # It may be another engine's.
                starter._finish(gather)
        self.streams.use(weights)

    def was_started_by_this_thread(self, gather: Any) -> bool:
        return self._in_flight.get(gather) == threading.get_ident()

    def wait_for_all(self) -> None:
        for gather in list(self._in_flight):
            self._finish(gather)
        if self.swap_buffers is not None:
            self.swap_buffers.drop_unused()

    def hide(self, weights: list[Weight]) -> None:
        """Keeps gathered weights for a later call, and makes them look released. See [Note: the cache]."""
        cache.hide(weights)

    @_torch.housekeeping
    def reveal(self, weights: list[Weight]) -> list[Weight]:
        """Makes hidden weights available again, and returns those that were still missing."""
        weights = cache.reveal(weights)
        shards.warn_of_lost_writes(weights, shards.WHILE_EMPTY)
        return weights

    @_torch.housekeeping
    def drop_if_stale(self, weights: list[Weight], batch_size: int) -> None:
        """Drops all of these kept weights if one of their shards has changed on any rank."""
        self.digest.note(Collective.CACHE_CHECK, weights)
        self.streams.wait_for_shards()
        self.wait(weights)
        if self.digest.highest(int(cache.is_stale(weights, batch_size)))[0]:
            _drop_data(weights)
        for weight in weights:
            weight.may_be_stale = False

    @_torch.housekeeping
    def free(self, weights: Iterable[Weight]) -> None:
        plain = []
        for weight in weights:
            parameter = weight.parameter
            weight.cached = None
            if weight.gather is not None:
                self.wait([weight])
            if parameter.ds_status is not AVAILABLE or parameter.is_external_param:
                continue
            if parameter.ds_zero_param_process_group is None:
                plain += [weight]
            else:
                self.streams.use([weight])
                parameter.partition()  # Under hpZ this also keeps a second, larger shard.
        _drop_data(plain)

    @_torch.housekeeping
    def drop(self, weights: Iterable[Weight]) -> None:
        """Frees weights whoever holds them, and whatever their layout."""
        _drop_data(weights)

    @_torch.housekeeping
    def gather_exactly(self, weights: Iterable[Weight]) -> None:
        """Gathers for readers that are no call, and may be on any stream. Nothing is rounded on the way."""
        batches: dict[int, list[Weight]] = defaultdict(list)
        elements, absent = 0, missing(weights)
        for weight in absent:
            if not self.quantizes and shards.is_plain(weight):
                elements += weight.size
                batches[elements // _PERSISTENT_BATCH] += [weight]
            else:
                self.digest.note(Collective.ALL_GATHER, [weight])
                self.streams.wait_for_shards()
                weight.forget_earlier_copy()
                weight.all_gather()
                self.observer.gathered([weight])
                if self.swap_buffers is not None:
                    self.swap_buffers.release([weight.parameter])
        for batch in batches.values():
            self.start(batch)
            self.wait(batch)
        if absent:
            self.streams.synchronize()

    @_torch.housekeeping
    def _finish(self, gather: Any) -> None:
        del self._in_flight[gather]
        for weight in gather.weights:
            weight.gather = None
        try:
            with _torch.profiler_range(f"zero3_ckpt::copy_out {gather.weights[0].name}"):
                gather.finish()
            self.observer.gathered(gather.weights)
            if self.swap_buffers is not None:
                self.swap_buffers.release([weight.parameter for weight in gather.weights])
        except BaseException:
            _drop_data(gather.weights)
            raise
        self.streams.weights_written(gather.weights)
        shards.warn_of_lost_writes(gather.weights, shards.WHILE_EMPTY)


def _drop_data(weights: Iterable[Weight]) -> None:
    """What `partition` comes to for a parameter that has its shard, without its logging and memory probes."""
    for weight in weights:
        parameter = weight.parameter
        parameter.data = parameter.new_empty(0)
        parameter.ds_status, weight.made_on, weight.version = NOT_AVAILABLE, None, parameter._version
        weight.has_unstored_edit = False
