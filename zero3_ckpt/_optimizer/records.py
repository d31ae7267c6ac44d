"""Saves and loads the states of whole tensors. `_core/placement.py` has the format.

torch's own `load_state_dict` would round each state to its parameter's 16 bits, and expects all of them on each rank.
So it gets only what belongs to no parameter.
"""

import copy
import itertools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils import _pytree

from zero3_ckpt._core.placement import Placement
from zero3_ckpt._optimizer.members import Member, Table, disown, optimizers_in, tables_of


@contextmanager
def without_states(optimizer: Optimizer) -> Iterator[list[Table]]:
    """Takes the parameters' states out of each table, and yields them."""
    tables = tables_of(optimizer)
    taken: list[Table] = [{key: table.pop(key) for key in list(table) if isinstance(key, Tensor)} for table in tables]
    try:
        yield taken
    finally:
        for table, states in zip(tables, taken, strict=True):
            table.update(states)


def make(
    optimizer: Optimizer, placement: Placement, members: list[Member], held: list[bool], groups: list[int]
) -> dict[str, Any]:
    with without_states(optimizer) as tables, _with_empty_states_in_wrappers(optimizer):
        shared = copy.deepcopy(optimizer.state_dict())
    states = {
        position: [dict(table.get(member.weight.parameter, {})) for table in tables]
        for position, member in enumerate(members)
        if held[position]
    }
    items = [item for by_table in states.values() for state in by_table for item in state.items()]
    on_device = {name for name, value in items if isinstance(value, Tensor) and not (value.dim() or value.is_cpu)}
    record = {"format": 1, "placement": placement.value, "groups": groups, "shared": shared, "states": states}
    return record | {"on_device": sorted(on_device)}


@contextmanager
def _with_empty_states_in_wrappers(optimizer: Optimizer) -> Iterator[None]:
    """Lookahead refuses a state dict that lacks an entry for a parameter, and Adagrad one whose entry is empty."""
    innermost = [tables_of(inner) for inner in optimizers_in(optimizer) if len(optimizers_in(inner)) == 1]
    inner_ids = {id(table) for tables in innermost for table in tables}
    own_tables = [table for table in tables_of(optimizer) if id(table) not in inner_ids]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for table in own_tables:
        table.update({parameter: {} for parameter in parameters})
    try:
        yield
    finally:
        for table, parameter in itertools.product(own_tables, parameters):
            table.pop(parameter, None)


def load(optimizer: Optimizer, record: dict[str, Any], members: list[Member], masters: list[Tensor]) -> Placement:
    shared = copy.deepcopy(record["shared"])
    # The groups may list other frozen parameters than the saved job's did.
    for saved, group in zip(shared.get("param_groups", ()), optimizer.param_groups, strict=False):
        saved["params"] = list(range(len(group["params"])))
    with without_states(optimizer) as old_tables:
        optimizer.load_state_dict(shared)
    tables = tables_of(optimizer)  # The load may have replaced them.
    for table, old in zip(tables, old_tables, strict=True):
        table.update(old)  # The constructor may have made states for frozen parameters too.
        for member in members:
            disown(table, member.weight.parameter)
    for position, by_table in record["states"].items():
        member = members[position]
        for table, state in zip(tables, by_table, strict=True):
            if state:
                table[member.weight.parameter] = {
                    name: _restored(value, masters[member.sub_group], name in record["on_device"])
                    for name, value in state.items()
                }
    return Placement(record["placement"])


def _restored(value: Any, master: Tensor, moves_scalars: bool) -> Any:
    def move(tensor: Tensor) -> Tensor:
        return tensor.to(master.device) if tensor.dim() or moves_scalars else tensor

    return _pytree.tree_map_only(Tensor, move, copy_of(value))  # It may be mapped from the checkpoint's file.


def copy_of(value: Any) -> Any:
    """A quantized state may be of a subclass that can be saved and not cloned."""
    return value.clone() if type(value) is Tensor else pickle.loads(pickle.dumps(value))
