"""The two ways to carry out one all-gather: the patch's own, and DeepSpeed's for shards of a special layout."""

from typing import Any, Protocol

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._core import bits
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.streams import Streams


class AllGather(Protocol):
    """A collective that its constructor has started. A `Gatherer` makes it, and calls `finish` once."""

    def finish(self) -> None:
        """Makes the current stream wait for the collective, and gives each weight its data."""


class PlainAllGather:
    """Gathers into a buffer with a row for each rank. A row holds that rank's shard of every weight."""

    def __init__(self, weights: list[ShardedParam], streams: Streams) -> None:
        self._weights = weights
        self._streams = streams
        self._sizes = [weight.shard_size for weight in weights]
        self._allocated_on = streams.current()
        self._done: Any = None  # This is an event, or the collective's handle where there are no streams.
        shard = weights[0].parameter.ds_tensor
        is_offloaded = not weights[0].has_shard_on_device()
        if not any(self._sizes):
            self._rows = self._new_rows()
        elif weights[0].ranks == 1 and not is_offloaded:
            self._rows = shard  # A lone rank gathers one weight at a time, and its shard is that weight.
        elif is_offloaded and not get_accelerator().is_pinned(shard):
            with streams.gathering_apart(reads_device=reads_device(weights)):
                self._allocated_on = streams.current()
                self._rows = self._new_rows()
                self._send()
        else:
            self._rows = self._new_rows()
            with streams.gathering():
                self._send()

    def finish(self) -> None:
        if self._done is not None:
            self._done.wait()
        rows = self._rows
        if self._streams.current() != self._allocated_on:
            self._streams.mark_in_use([rows])
        first = self._weights[0]
        if first.parameter.ds_persist and first.ranks > 1:
            keep_own_slices(self._weights, rows[first.rank], self._sizes)
        parts = [rows]
        if len(self._weights) > 1:
            # Each weight gets memory of its own, so that a view which the user keeps holds nothing else.
            ranks = first.ranks
            parts = [rows.new_empty((ranks, size)) for size in self._sizes]
            if rows.numel():  # CUDA's kernel divides by the total size.
                torch.split_with_sizes_copy(rows, self._sizes, dim=1, out=parts)
        for weight, part in zip(self._weights, parts, strict=True):
            weight.to_gathered(part.as_strided(weight.parameter.ds_shape, weight.strides))

    def _new_rows(self) -> Tensor:
        first = self._weights[0]
        device = get_accelerator().current_device_name()
        return first.parameter.ds_tensor.new_empty((first.ranks, sum(self._sizes)), device=device)

    def _send(self) -> None:
        first = self._weights[0]
        has_streams = self._streams.exist
        row = self._rows[first.rank]
        bits.join([weight.parameter.ds_tensor for weight in self._weights], row)
        if first.ranks > 1:
            # On a GPU a synchronous collective holds up only its stream. An asynchronous one would make torch 2.6
            # hold its buffer back from the allocator, for as long as the device is behind the host.
            self._done = comm.allgather_fn(self._rows.view(-1), row, group=first.group, async_op=not has_streams)
        if has_streams:
            if first.ranks > 1:
                self._streams.wait_if_first_collective()
            self._done = self._streams.event()


class DeepSpeedAllGather:
    """Like `PlainAllGather`, for shards that are quantized, on NVMe, or sent in another dtype."""

    def __init__(self, weights: list[ShardedParam], streams: Streams, quantize: bool) -> None:
        self._weights = weights
        self._streams = streams
        parameters = [weight.parameter for weight in weights]
        with streams.gathering_apart(reads_device=reads_device(weights)):
            self._done = weights[0].stock_all_gather_coalesced(parameters, quantize=quantize)
            if streams.exist:
                self._done.wait()  # This unpacks the weights on the side stream, and does not hold up the host.
                streams.wait_if_first_collective()
                self._done = streams.event()

    def finish(self) -> None:
        self._done.wait()
        self._streams.mark_in_use([weight.parameter for weight in self._weights])
        for weight in self._weights:
            weight.to_gathered(weight.parameter.data)


def keep_own_slices(weights: list[ShardedParam], own_row: Tensor, sizes: list[int]) -> None:
    """Keeps what will tell the edits in these persistent weights, with one copy for all."""
    for weight, own in zip(weights, own_row.clone().split_with_sizes(sizes), strict=True):
        weight.edits.slice_before = own


def reads_device(weights: list[ShardedParam]) -> bool:
    shards = [shard for w in weights for shard in (w.parameter.ds_tensor, w.parameter.ds_secondary_tensor)]
    return any(shard is not None and get_accelerator().on_accelerator(shard) for shard in shards)
