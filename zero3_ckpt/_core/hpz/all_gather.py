"""One all-gather in two levels. See [Note: two levels]."""

from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._core import bits
from zero3_ckpt._core.gathers.all_gather import keep_own_slices, reads_device
from zero3_ckpt._core.hpz.nodes import Nodes
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.streams import Streams


class TwoLevelAllGather:
    """Like `PlainAllGather`, but it crosses between nodes only for the weights that have no secondary shard.

    Its buffer has a table for each rank of this node. A table has a row for each of that rank's peers, which holds
    the peer's shard of every weight.
    """

    def __init__(self, weights: list[ShardedParam], streams: Streams, nodes: Nodes) -> None:
        self._weights = weights
        self._streams = streams
        self._nodes = nodes
        self._fetched = [weight for weight in weights if weight.hpz.secondary is None]
        self._done: Any = None  # This is an event, or the collective's handle where there are no streams.
        first = weights[0]
        if first.has_shard_on_device() or get_accelerator().is_pinned(first.parameter.ds_tensor):
            self._allocate()
            with streams.gathering():
                self._send()
        else:
            with streams.gathering_apart(reads_device=reads_device(weights)):
                self._allocate()
                self._send()

    def finish(self) -> None:
        if self._done is not None:
            self._done.wait()
        streams = self._streams
        nodes = self._nodes
        if streams.current() != self._allocated_on:
            streams.mark_in_use([self._tables, self._from_peers])
        if self._fetched:
            streams.shards_written()  # Whichever stream reads the new secondary shards next has to follow this wait.
        sizes = [weight.shard_size for weight in self._weights]
        # A weight's shards lie in the order of the ranks, which is by node first and by position second.
        # `split_with_sizes_copy` cannot copy them out, because on CUDA it ignores the transposition.
        by_node = self._tables.transpose(0, 1)
        parts = [part.clone(memory_format=torch.contiguous_format) for part in by_node.split_with_sizes(sizes, dim=2)]
        if self._weights[0].parameter.ds_persist:
            keep_own_slices(self._weights, self._tables[nodes.position, nodes.index], sizes)
        for weight, part in zip(self._weights, parts, strict=True):
            weight.to_gathered(part.as_strided(weight.parameter.ds_shape, weight.strides))

    def _allocate(self) -> None:
        nodes = self._nodes
        shard = self._weights[0].parameter.ds_tensor
        device = get_accelerator().current_device_name()
        self._allocated_on = self._streams.current()
        self._tables = shard.new_empty((nodes.size, nodes.count, _shard_sizes(self._weights)), device=device)
        self._from_peers = shard.new_empty((nodes.count, _shard_sizes(self._fetched)), device=device)
        for weight in self._fetched:
            if not weight.parameter.ds_persist:  # A persistent weight is gathered again only after it has changed.
                weight.hpz.secondary = _new_secondary(weight, nodes)

    def _send(self) -> None:
        nodes = self._nodes
        has_streams = self._streams.exist
        if self._tables.numel():
            table = self._tables[nodes.position]
            fetched = self._fetch_from_peers()
            secondaries = [fetched.get(weight, weight.hpz.secondary) for weight in self._weights]
            torch.cat([_uploaded(secondary, table) for secondary in secondaries], dim=1, out=table)
            # `PlainAllGather` says why this is synchronous on a GPU.
            self._done = comm.allgather_fn(
                self._tables.view(-1), table.view(-1), group=nodes.inside, async_op=not has_streams
            )
            if fetched:  # Only then does it wait for the ranks of other nodes too.
                self._streams.wait_if_first_collective()
        if has_streams:
            self._done = self._streams.event()

    def _fetch_from_peers(self) -> dict[ShardedParam, Tensor]:
        """Fills the new secondary shards, and returns their values on the device."""
        weights = self._fetched
        if not weights:
            return {}
        rows = self._from_peers
        if rows.numel():
            row = rows[self._nodes.index]
            bits.join([weight.parameter.ds_tensor for weight in weights], row)
            comm.allgather_fn(rows.view(-1), row, group=self._nodes.across)
        parts = rows.split_with_sizes([weight.shard_size for weight in weights], dim=1)
        fetched = dict(zip(weights, parts, strict=True))
        for weight, values in fetched.items():
            if weight.hpz.secondary is not None:
                weight.hpz.secondary.copy_(values, non_blocking=True)
        return fetched


def _shard_sizes(weights: list[ShardedParam]) -> int:
    return sum([weight.shard_size for weight in weights])


def _new_secondary(weight: ShardedParam, nodes: Nodes) -> Tensor:
    """As on stock, it lies where the shard does, so offloading keeps it off the device."""
    shard = weight.parameter.ds_tensor
    is_pinned = not weight.has_shard_on_device() and shard.is_pinned()
    return shard.new_empty((nodes.count, weight.shard_size), pin_memory=is_pinned)


def _uploaded(secondary: Any, like: Tensor) -> Tensor:
    return secondary if secondary.device == like.device else secondary.to(like.device, non_blocking=True)
