"""The values of a sharded tensor, which either a shard or the whole can be computed of. See [Note: sharded tensors]."""

from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat.subclasses import Operator, map_instances
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam

_MOST_OPERATORS = 32  # A sum that grows in every step must not hold all of its terms.


class Values:
    """They never change. Both methods return vectors, which the caller must not change either."""

    weight: ShardedParam
    owner: Any  # The `ShardedTensors` that they come from.
    operators = 0
    is_zeroed = False

    def shard(self) -> Tensor:
        raise NotImplementedError

    def whole(self, gathered: dict["Values", Tensor] | None = None) -> Tensor:
        raise NotImplementedError

    def can_grow(self) -> bool:
        """Whether one more operator may be left for later."""
        raise NotImplementedError


class Stored(Values):
    """What is in the owner's shards, or was there before they changed."""

    def __init__(self, owner: Any, key: str, weight: ShardedParam) -> None:
        self.owner = owner
        self.key = key
        self.weight = weight
        self._old_shard: Tensor | None = None
        self._old_whole: Tensor | None = None

    def __repr__(self) -> str:
        return self.key

    def keep_shard(self, name: str, shard: Tensor) -> None:
        self.key = name
        self._old_shard = shard

    def keep_whole(self, whole: Tensor) -> None:
        """For values that only some ranks have kept."""
        self._old_whole = whole

    def shard(self) -> Tensor:
        if self._old_whole is not None:
            return own_part(self.weight, self._old_whole)
        return self.owner.shard(self.key) if self._old_shard is None else self._old_shard

    def whole(self, gathered: dict[Values, Tensor] | None = None) -> Tensor:
        if self._old_whole is not None:
            return self._old_whole
        gathered = {} if gathered is None else gathered
        if self not in gathered:
            what = "shard" if self._old_shard is None else "old shard"
            rows = self.owner.rows(self.weight.group, what, self.key, self.weight.shard_size)
            gathered[self] = rows.reshape(-1)[: self.weight.size]
        return gathered[self]

    def can_grow(self) -> bool:
        return self._old_shard is None and self._old_whole is None


class Computed(Values):
    """The result of an elementwise operator. Its other tensor arguments are scalars."""

    def __init__(self, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Values]) -> None:
        self._operator = operator
        self._arguments = (args, kwargs)
        self._inputs = inputs
        self.weight = inputs[0].weight
        self.owner = inputs[0].owner
        self.is_zeroed = operator is torch.ops.aten.zero_.default
        self.operators = 1 + sum(values.operators for values in inputs)

    def __repr__(self) -> str:
        """A tensor's value is left out, since the host would have to wait for it."""
        return f"{self._operator}{map_instances(Tensor, lambda _: 'scalar', self._arguments)}"

    def shard(self) -> Tensor:
        return self._apply({values: values.shard() for values in self._inputs})

    def whole(self, gathered: dict[Values, Tensor] | None = None) -> Tensor:
        gathered = {} if gathered is None else gathered
        return self._apply({values: values.whole(gathered) for values in self._inputs})

    def can_grow(self) -> bool:
        return self.operators < _MOST_OPERATORS and all(values.can_grow() for values in self._inputs)

    def _apply(self, vectors: dict[Values, Tensor]) -> Tensor:
        """An offloaded shard, and a tensor that one rank has read alone, are on the host."""
        device = vectors[self._inputs[0]].device
        args, kwargs = map_instances(Values, vectors.__getitem__, self._arguments)
        args, kwargs = map_instances(Tensor, lambda tensor: readback.to_device(tensor, device), (args, kwargs))
        if self._operator._schema.is_mutable:
            args = (args[0].clone(), *args[1:])
        return self._operator(*args, **kwargs)


def own_part(weight: ShardedParam, whole: Tensor) -> Tensor:
    """The elements of a tensor of the weight's shape that belong to this rank."""
    return whole.detach().reshape(-1)[weight.own_start : weight.own_start + weight.own_size]
