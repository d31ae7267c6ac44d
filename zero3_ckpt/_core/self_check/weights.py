"""Checks that what each call reads is, bit for bit, what the shards hold. See [Note: the self-check].

There are two steps. When an all-gather finishes, the checksum of the gathered copy has to be the sum of the ranks'
checksums of their shards. When a call then reads the copy, neither it nor this rank's shard may have changed. A call
may edit its own weights, so a copy that stays gathered gets new checksums when a call releases it.

A persistent weight has only the first step, because a loop may rightly change its gathered copy between calls.
"""

from collections.abc import Collection, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._core.param import AVAILABLE, ShardedParam
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.self_check.projection import Projector
from zero3_ckpt._core.streams import Streams

# The later ones come first when several are found, since they would cause the earlier ones.
_FAULTS = (
    "a call read a gathered copy of {} that is older than its shard. If your code writes to `ds_tensor` inside a "
    "forward, or between a forward and its backward, make that write before the forward",
    "the gathered copy of {} changed between its all-gather and a call that read it. If a forward of yours edits "
    "another module's weights, make that edit through the parameter, not through a tensor that you have kept",
    "an all-gather of {} did not give the bits that its shards hold",
)
_SHARD_CHANGED, _COPY_CHANGED, _GATHERED_WRONGLY = range(3)
_MOST_UNFOLDED = 4096


class WeightCheck:
    """Collects checksums on the device for one model. A fault is a number, which `describe` puts into words."""

    def __init__(
        self,
        weights: Sequence[ShardedParam],
        projector: Projector,
        streams: Streams,
        rank_check: RankCheck,
        quantizes: bool,
    ) -> None:
        self.is_on = False
        self._weights = weights
        self._projector = projector
        self._streams = streams
        self._rank_check = rank_check
        self._places = {weight: place for place, weight in enumerate(weights)}
        # Quantization rounds these on the way, so they are compared with the first rank's copy instead.
        self.quantized = {weight for weight in weights if quantizes or weight.is_quantized()}
        # An expert is sharded over some of the ranks, and so takes no part in a sum over all.
        self.on_fewer_ranks = {weight for weight in weights if weight.ranks != len(rank_check.ranks)}
        self._gathers: list[tuple[int, Tensor]] = []  # A weight's place, and the checksums of its copy and shard.
        self._reads: list[tuple[int, Tensor, Tensor]] = []  # The same, and the checksums that were expected.
        self._sums: Tensor | None = None  # For each weight, the checksums of all its gathers since the last exchange.
        self._fault: Tensor | None = None

    def turn(self, is_on: bool) -> None:
        if self.is_on and not is_on:
            for weight in self._weights:
                weight.check.checksums = None
        self.is_on = is_on

    def gathered(self, weights: Collection[ShardedParam]) -> None:
        """An all-gather has finished. Every rank hears of the same ones."""
        if not self.is_on:
            return
        for weight in weights:
            if weight in self._places:
                weight.check.checksums = self._checksums(weight, has_shard=True)
                if weight not in self.on_fewer_ranks:
                    self._gathers.append((self._places[weight], weight.check.checksums))

    def acquired(self, weights: Collection[ShardedParam]) -> None:
        """A call is about to read these, in forward or in backward."""
        if not self.is_on:
            return
        for weight in weights:
            # Another call that holds the weight may be editing it.
            if self._is_followed(weight) and len(weight.holders) == 1 and weight.check.checksums is not None:
                self._reads.append((self._places[weight], self._checksums(weight), weight.check.checksums))
        if len(self._reads) > _MOST_UNFOLDED:
            self._fold()

    def released(self, weights: Collection[ShardedParam]) -> None:
        """A call is done with these. Some may stay gathered for another."""
        if not self.is_on:
            return
        for weight in weights:
            if not weight.holders:
                weight.check.checksums = self._checksums(weight) if self._is_followed(weight) else None

    def used_alone(self, weights: Collection[ShardedParam]) -> None:
        """This replaces the last two for a call that needs no other rank, and so could tell none of a fault."""
        if self.is_on:
            for weight in weights:
                weight.check.checksums = None  # The call may have edited it.

    @torch_internals.outside_modes
    def exchange(self) -> Tensor:
        """Adds up the shards' checksums over the ranks. Returns the worst fault that this rank has seen, or zero."""
        sums, fault = self._fold()
        of_copies, of_shards = sums.t().contiguous()
        if len(self._rank_check.ranks) > 1:
            dist.all_reduce(of_shards, group=self._rank_check.group)
        places = torch.arange(len(self._weights), device=sums.device)
        self._fault = torch.maximum(fault, self._worst(_GATHERED_WRONGLY, places, of_copies != of_shards))
        self._sums = None
        return self._fault

    def forget_fault(self) -> None:
        self._fault = None

    def describe(self, fault: int) -> str:
        kind, place = divmod(fault - 1, len(self._weights))
        return _FAULTS[kind].format(self._weights[place].name)

    @torch_internals.outside_modes
    def _is_followed(self, weight: ShardedParam) -> bool:
        """Whether only calls change its gathered copy."""
        parameter = weight.parameter
        if weight not in self._places or parameter.ds_status is not AVAILABLE or parameter.numel() != weight.size:
            return False
        if weight.ranks == 1 and parameter.data_ptr() == parameter.ds_tensor.data_ptr():
            return False  # A lone rank reads the shard itself.
        is_the_users = parameter.ds_persist or parameter.is_external_param or weight.gathered_by_user
        return not is_the_users and parameter._version == weight.version

    @torch_internals.outside_modes
    def _checksums(self, weight: ShardedParam, has_shard: bool = False) -> Tensor:
        """Those of the gathered copy and of this rank's shard. One on NVMe is in memory only if `has_shard`."""
        parameter = weight.parameter
        dtype = parameter.dtype if weight in self.quantized else weight.dtype_in_transit()
        self._streams.wait_for_shards()
        of_copy = self._projector.checksum(weight, parameter.reshape(-1), 0, dtype)
        if weight in self.quantized:
            of_shard = of_copy if weight.rank == 0 else torch.zeros_like(of_copy)
        elif has_shard or not weight.is_on_nvme():
            of_shard = self._projector.checksum(weight, parameter.ds_tensor[: weight.own_size], weight.own_start, dtype)
        elif weight.check.checksums is not None:
            self._streams.wait_for_checks([weight.check.checksums])
            of_shard = weight.check.checksums[1]
        else:
            of_shard = torch.zeros_like(of_copy)
        self._streams.check_written()
        self._streams.shards_written()  # It was only read, but a write on another stream has to wait for that too.
        return torch.stack([of_copy, of_shard])

    @torch_internals.outside_modes
    def _fold(self) -> tuple[Tensor, Tensor]:
        """Reduces the records so far to the sums and the worst fault, and returns those."""
        device = self._projector.device
        earlier = [tensor for tensor in (self._sums, self._fault) if tensor is not None]
        of_gathers = [checksums for _, checksums in self._gathers]
        of_reads = [checksums for _, found, expected in self._reads for checksums in (found, expected)]
        self._streams.wait_for_checks(earlier + of_gathers + of_reads)
        sums = self._sums
        if sums is None:
            sums = torch.zeros((len(self._weights), 2), dtype=torch.int64, device=device)
        fault = sums.new_zeros(()) if self._fault is None else self._fault
        if self._gathers:
            places, checksums = zip(*self._gathers, strict=True)
            sums = sums.index_add(0, self._on_device(places), torch.stack(checksums))
        if self._reads:
            places, found, expected = zip(*self._reads, strict=True)
            copy_differs, shard_differs = (torch.stack(found) != torch.stack(expected)).t()
            fault = torch.maximum(fault, self._worst(_COPY_CHANGED, self._on_device(places), copy_differs))
            fault = torch.maximum(fault, self._worst(_SHARD_CHANGED, self._on_device(places), shard_differs))
        self._gathers.clear()
        self._reads.clear()
        self._sums = sums
        self._fault = fault
        self._streams.check_written()
        return sums, fault

    def _worst(self, kind: int, places: Tensor, is_faulty: Tensor) -> Tensor:
        return ((places + 1 + kind * len(self._weights)) * is_faulty).max()

    def _on_device(self, places: Sequence[int]) -> Tensor:
        return torch.tensor(places, device="cpu").to(self._projector.device, non_blocking=True)
