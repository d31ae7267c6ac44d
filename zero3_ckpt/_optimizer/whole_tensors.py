"""Brings whole masters and gradients to the ranks that step them, and takes the new masters back to their shards."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from zero3_ckpt._compat import engines
from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.placement import owners_of
from zero3_ckpt._model.scope import Code, scope
from zero3_ckpt._optimizer.members import Member

_BUCKET_SIZE = 2**25  # About this many elements are on the device at once for an offloaded optimizer's replicas.


class Shards:
    """Moves nothing. Each of these classes takes a flat tensor for each sub-group."""

    def __init__(self, members: list[Member]) -> None:
        self._all_members = members
        self._members = [member for member in members if member.weight.size]

    def lend(self, masters: list[Tensor], gradients: dict[Member, Tensor], method: Callable[[], object]) -> None:
        """Calls the optimizer's method while its parameters hold their masters. It empties `gradients`."""
        stepped = self.collect(masters)

        def take_back(member: Member) -> None:
            values = member.weight.take_from_optimizer()
            if member in stepped:
                stepped[member] = values

        with ExitStack() as loans:
            for member in self._all_members:
                values = stepped[member] if member in stepped else masters[member.sub_group].new_empty(0)
                member.weight.lend_to_optimizer(values, gradients.pop(member, None))
                loans.callback(take_back, member)
            with scope(Code.USER):
                method()
        self.give_back(stepped, masters)

    def collect(self, flats: list[Tensor]) -> dict[Member, Tensor]:
        """The tensors that this rank steps, on the device of their flat tensor."""
        return {member: member.part_of(flats[member.sub_group]) for member in self._members}

    def give_back(self, stepped: dict[Member, Tensor], flats: list[Tensor]) -> None:
        for member, values in stepped.items():
            place = member.part_of(flats[member.sub_group])
            if values.data_ptr() != place.data_ptr():  # The optimizer has assigned to `.data`.
                place.copy_(values)


class Replicas(Shards):
    """Every rank gets every tensor, and keeps its own part of the result."""

    def collect(self, flats: list[Tensor]) -> dict[Member, Tensor]:
        wholes = {}
        for (sub_group, _), alike in itertools.groupby(self._members, key=_bucket_of):
            members = list(alike)
            offset = members[0].start
            flat = flats[sub_group].detach()[offset : members[-1].end]
            rows = readback.to_device(bits.all_gather(flat, members[0].weight.group), flat.device)
            for member in members:
                padded = rows[:, member.start - offset : member.end - offset]
                wholes[member] = _unpadded(padded.clone(memory_format=torch.contiguous_format), member)
        return wholes

    def give_back(self, stepped: dict[Member, Tensor], flats: list[Tensor]) -> None:
        for member, values in stepped.items():
            weight = member.weight
            own = values.reshape(-1)[weight.own_start : weight.own_start + weight.own_size]
            member.part_of(flats[member.sub_group])[: weight.own_size].copy_(own)


class Owners(Shards):
    """Each tensor goes to one rank. In each all-to-all every rank gets at most one, so all links work at once."""

    @cached_property
    def _owners(self) -> dict[Member, int]:
        """Each one's rank in its own process group. Experts have other groups than the rest of a model."""
        by_group = defaultdict(list)
        for member in self._all_members:
            by_group[member.weight.group].append(member)
        owners: dict[Member, int] = {}
        for members in by_group.values():
            ranks = owners_of([member.weight.size for member in members], members[0].weight.ranks)
            owners.update(zip(members, ranks, strict=True))
        return owners

    @cached_property
    def _rounds(self) -> list[dict[int, Member]]:
        """Each has a member for some of the owners. Those of one round are of about one size."""
        queues: dict[object, dict[int, list[Member]]] = defaultdict(lambda: defaultdict(list))
        for member in sorted(self._members, key=lambda member: -member.weight.size):
            queues[member.weight.group][self._owners[member]].append(member)
        return [
            {owner: owned[turn] for owner, owned in sorted(by_owner.items()) if turn < len(owned)}
            for by_owner in queues.values()
            for turn in range(max(map(len, by_owner.values())))
        ]

    def is_own(self, member: Member) -> bool:
        return self._owners[member] == member.weight.rank

    def collect(self, flats: list[Tensor]) -> dict[Member, Tensor]:
        wholes = {}
        for members in self._rounds:
            first = next(iter(members.values()))
            own = members.get(first.weight.rank)
            shards = torch.cat([member.part_of(flats[member.sub_group]) for member in members.values()])
            padded = _all_to_all(shards, members, is_to_owners=True)
            if own is not None:
                wholes[own] = _unpadded(readback.to_device(padded, shards.device), own)
        return wholes

    def give_back(self, stepped: dict[Member, Tensor], flats: list[Tensor]) -> None:
        for members in self._rounds:
            first = next(iter(members.values()))
            padded = flats[first.sub_group].new_empty(0)
            if (own := members.get(first.weight.rank)) is not None:
                padded = stepped.pop(own).reshape(-1).to(padded.dtype)
                if padding := own.weight.ranks * own.weight.shard_size - own.weight.size:
                    padded = torch.cat([padded, padded.new_zeros(padding)])
            shards = readback.to_device(_all_to_all(padded, members, is_to_owners=False), padded.device)
            for member, shard in zip(members.values(), shards.split(_shard_sizes(members.values())), strict=True):
                member.part_of(flats[member.sub_group]).copy_(shard)


def _bucket_of(member: Member) -> tuple[int, int]:
    return member.sub_group, member.start * member.weight.ranks // _BUCKET_SIZE


def _all_to_all(sent: Tensor, members: dict[int, Member], is_to_owners: bool) -> Tensor:
    """On one side are this rank's shards of all members, and on the other all shards of this rank's own member."""
    weight = next(iter(members.values())).weight
    by_owner = [members[rank].weight.shard_size if rank in members else 0 for rank in range(weight.ranks)]
    of_own = [by_owner[weight.rank]] * weight.ranks
    sent_sizes, received_sizes = (by_owner, of_own) if is_to_owners else (of_own, by_owner)
    if weight.ranks == 1:
        return sent
    sent = sent.to(engines.device())
    received = sent.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=weight.group)
    return received


def _shard_sizes(members: Iterable[Member]) -> list[int]:
    return [member.weight.shard_size for member in members]


def _unpadded(padded: Tensor, member: Member) -> Tensor:
    return padded.view(-1)[: member.weight.size].view(member.weight.parameter.ds_shape)
