"""The parameters that an engine trains, and the tables in which its optimizer keeps their states."""

from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zero3_ckpt._compat import engines
from zero3_ckpt._core.param import ShardedParam, weight_of

State = dict[str, Any]
Table = MutableMapping[Any, State]  # An optimizer's `state`.


@dataclass(frozen=True, eq=False)
class Member:
    """A trained parameter, and its place in its sub-group's flat master."""

    weight: ShardedParam
    name: str
    sub_group: int
    start: int
    end: int

    def part_of(self, flat: Tensor) -> Tensor:
        return flat.detach()[self.start : self.end]


def members_of(engine: engines.Engine) -> list[list[Member]]:
    """A list for each of DeepSpeed's sub-groups."""
    names = {id(parameter): name for parameter, name in engine.param_names.items()}  # Checkpoints use these.
    sub_groups = []
    for index, parameters in enumerate(engine.optimizer.fp16_groups):
        members: list[Member] = []
        for weight in map(weight_of, parameters):
            name = names.get(id(weight.parameter), str(weight.index))
            start = members[-1].end if members else 0
            members.append(Member(weight, name, index, start, start + weight.shard_size))
        sub_groups.append(members)
    return sub_groups


def optimizers_in(outermost: Optimizer) -> list[Optimizer]:
    """It, and those that it wraps or combines."""
    found = [outermost]
    for optimizer in found:
        for value in vars(optimizer).values():
            items = value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]
            found += [item for item in items if isinstance(item, Optimizer) and item not in found]
    return found


def tables_of(outermost: Optimizer) -> list[Table]:
    """A wrapper may have a `state` of its own, or share that of the optimizer inside it."""
    tables = [getattr(optimizer, "state", None) for optimizer in optimizers_in(outermost)]
    return list({id(table): table for table in tables if isinstance(table, MutableMapping)}.values())


def disown(table: Table, parameter: Any) -> None:
    """Drops the state of a parameter that another rank steps, but not the flags that the optimizer may look up."""
    state = table.pop(parameter, {})
    if flags := {name: value for name, value in state.items() if isinstance(value, bool | str)}:
        table[parameter] = flags


def is_scalar(value: Any) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | str | None)


def is_elementwise(value: Any, length: int) -> bool:
    """A subclass, such as a quantized state, is more than its elements."""
    return type(value) is Tensor and value.shape == (length,)
