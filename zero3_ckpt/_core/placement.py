"""Where an optimizer's step takes place, and how a checkpoint holds a state that is not flat.

Such a state is saved in place of the torch optimizer's state dict, which is left without groups so that stock DeepSpeed
refuses it. A flat state in an optimizer's own format gets the same entry beside that dict, since it could not be cut
for another number of ranks. The entry `RECORD` has:

format       1
placement    The value of a `Placement`.
groups       For each trained parameter, in the order of DeepSpeed's sub-groups, the index of its group.
shared       The optimizer's own `state_dict()` without any parameter's state, which is the same on all ranks.
states       By a parameter's position in that order, its state in the optimizer and in each one that this wraps.
             A rank saves those that it holds.
on_device    The names of the states that are scalar tensors on the device. Other scalars are on the host.
"""

import heapq
from collections.abc import Sequence
from enum import Enum

RECORD = "zero3_ckpt_by_parameter"
IS_FLAT = "_zero3_ckpt_is_flat"  # This attribute of DeepSpeed's optimizer tells a load what it can take.


class Placement(Enum):
    """What a parameter holds while the optimizer steps it. Each costs more than the one before."""

    FLAT = "flat"  # Nothing. The optimizer gets DeepSpeed's flat masters in its place.
    SHARDS = "shards"
    OWNERS = "owners"  # The whole tensor on one rank, and nothing on the others.
    REPLICAS = "replicas"  # The whole tensor on every rank.


def owners_of(sizes: Sequence[int], ranks: int) -> list[int]:
    """Gives each tensor, from the largest down, to the rank that has the fewest elements so far."""
    loads = [(0, rank) for rank in range(ranks)]
    owners = [0] * len(sizes)
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        load, owners[position] = loads[0]
        heapq.heapreplace(loads, (load + sizes[position], owners[position]))
    return owners
