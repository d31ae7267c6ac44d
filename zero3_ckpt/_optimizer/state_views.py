"""Shows the shards of an optimizer's state as whole tensors between steps. See [Note: sharded tensors]."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._access.expressions import own_part
from zero3_ckpt._access.sharded import ShardedTensors
from zero3_ckpt._access.sharded_views import ShardedView
from zero3_ckpt._compat import engines
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import readback
from zero3_ckpt._optimizer.members import Member, State, Table, is_elementwise


class StateViews(ShardedTensors):
    """Puts lazy views into the states of one engine's parameters, and takes them out for the optimizer."""

    noun = "optimizer states"
    moves_lazily = True  # Trainers move all states to the host at their end, which must not gather them.

    def __init__(self, engine: engines.Engine, members: list[Member], flat_table: Callable[[], Table]) -> None:
        """`flat_table` has the shards that this rank has not shown, and another rank may read."""
        super().__init__(engines.process_group(engine))
        self._masters = engine.optimizer.fp32_partitioned_groups_flat
        self._members = members
        self._flat_table = flat_table
        self._shards: dict[str, Tensor] = {}
        self._counters: set[str] = set()

    def shard(self, key: str, on_host: bool = False) -> Tensor:
        _, position, name = json.loads(key)
        member = self._members[position]
        if (shard := self._shards.get(key)) is None:
            shard = member.part_of(self._flat_table()[self._masters[member.sub_group]][name])
        return shard.detach()[: member.weight.own_size]

    def shards(self) -> list[Tensor]:
        return list(self._shards.values())

    def write(self, values: Iterable[tuple[str, Tensor]]) -> None:
        for key, new in values:
            shard = self.shard(key)
            shard.copy_(readback.to_device(new, shard.device))

    @outside_modes
    def show(self, tables: list[Table]) -> None:
        shards = {}
        for key, member, state, name in self._entries(tables):
            value = state[name]
            if not is_elementwise(value, member.weight.shard_size):
                self._counters.add(key)
                continue
            if key in self._views and (self._views[key].dtype, self._views[key].device) != (value.dtype, value.device):
                del self._views[key]
            shards[key] = value
            state[name] = self.view(key, member.weight, value.dtype, value.device)
        self._shards = shards

    @outside_modes
    def hide(self, tables: list[Table]) -> None:
        """Also cuts this rank's shard out of each whole tensor that the user's code has put there."""
        shown = set()
        for key, member, state, name in self._entries(tables):
            value = state[name]
            if value is self._views.get(key) and key in self._shards:
                state[name] = self._shards[key]
                shown.add(key)
            elif is_whole(name, value, member.weight.parameter.ds_shape) and (value.dim() or key not in self._counters):
                state[name] = self._shard_of(value, member)
        for key in self._views.keys() - shown:
            self.let_go(key)

    def _entries(self, tables: list[Table]) -> Iterator[tuple[str, Member, State, str]]:
        for index, table in enumerate(tables):
            for position, member in enumerate(self._members):
                state = table.get(member.weight.parameter) or {}
                for name in list(state):
                    if isinstance(state[name], Tensor):
                        yield json.dumps([index, position, name]), member, state, name

    def _shard_of(self, whole: Tensor, member: Member) -> Tensor:
        weight = member.weight
        if isinstance(whole, ShardedView) and whole.is_lazy_whole():
            own = whole.source.values.shard().to(whole.dtype)
        else:
            own = own_part(weight, whole if type(whole) is Tensor else whole.clone())
        padded = torch.cat([own, own.new_zeros(weight.shard_size - weight.own_size)])
        return like_master(padded, weight.parameter.dtype, self._masters[member.sub_group])


def is_whole(name: str, value: Any, shape: torch.Size) -> bool:
    """A scalar parameter's step count has its shape too."""
    return isinstance(value, Tensor) and value.shape == shape and name != "step"


def like_master(value: Tensor, parameter_dtype: torch.dtype, master: Tensor) -> Tensor:
    """Fits a state that was made for the parameter, as by the optimizer's constructor, to its master."""
    value = readback.to_device(value, master.device)
    return value.to(master.dtype) if value.dtype == parameter_dtype else value


class TableOnDemand(MutableMapping[Any, State]):
    """Stands for `optimizer.state`, and is filled when the user's code first looks. Other loops pay nothing for it."""

    def __init__(self, fill: Callable[[Table], None], flat_table: Callable[[], Table]) -> None:
        self._fill = fill
        self._flat_table = flat_table
        self._entries: dict[Any, State] = {}
        self._was_filled = False

    def is_in_use(self) -> bool:
        return self._was_filled or bool(self._entries)

    def _filled(self) -> dict[Any, State]:
        if not self.is_in_use():
            self._fill(self._entries)
            self._was_filled = bool(self._entries)
        return self._entries

    def _table_for(self, key: Any) -> Table:
        """Scripts for stock ZeRO-3 look a state up by its flat master."""
        flat = self._flat_table()
        return flat if key in flat else self._filled()

    def __getitem__(self, parameter: Any) -> State:
        return self._table_for(parameter).setdefault(parameter, {})  # torch's own table is a defaultdict.

    def __setitem__(self, parameter: Any, state: State) -> None:
        self._filled()[parameter] = state

    def __delitem__(self, parameter: Any) -> None:
        del self._filled()[parameter]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._filled())

    def __len__(self) -> int:
        return len(self._filled())

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self._table_for(parameter)

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self._table_for(parameter).get(parameter, default)

    def setdefault(self, parameter: Any, default: Any = None) -> Any:
        return self._filled().setdefault(parameter, default)

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())
