"""Loads an optimizer's state that was saved for each parameter. `_core/placement.py` has the format."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._checkpoints.checkpoint import Checkpoint, TrainedShards
from zero3_ckpt._checkpoints.layout import Layout
from zero3_ckpt._checkpoints.optimizer_state import WEIGHTS_ONLY_REMEDY
from zero3_ckpt._compat import engines
from zero3_ckpt._core.placement import IS_FLAT, RECORD, Placement, owners_of
from zero3_ckpt._errors import Zero3CkptError


def record_in(optimizer_states: dict[str, Any]) -> dict[str, Any] | None:
    """Takes the state dict of a ZeRO optimizer."""
    return optimizer_states.get(RECORD) or optimizer_states["optimizer_state_dict"].get(RECORD)


def is_flat(optimizer: engines.Optimizer) -> bool:
    return getattr(optimizer, IS_FLAT)


def check_optimizer(optimizer: engines.Optimizer, optimizer_states: dict[str, Any]) -> None:
    if (record := record_in(optimizer_states)) is None:
        return
    if record["format"] != 1:
        raise Zero3CkptError("A newer zero3_ckpt has saved the optimizer's state. Upgrade it.")
    if is_flat(optimizer) and RECORD not in optimizer_states:
        raise Zero3CkptError(
            f"The saved job's optimizer had the placement {record['placement']!r}, and this job's steps flat shards. "
            f"Use the saved job's optimizer and settings. {WEIGHTS_ONLY_REMEDY}"
        )


class WholeState:
    """Like `OptimizerState`. It copies the states of the parameters that this rank steps out of their owners' files."""

    def __init__(self, checkpoint: Checkpoint, layout: Layout, optimizer: engines.Optimizer, record: Any) -> None:
        saved = checkpoint.layout
        placement = Placement(record["placement"])
        saved_positions = {name: position for position, name in enumerate(saved.places)}
        groups = [optimizer.sub_group_to_group_id[place.sub_group] for place in layout.places.values()]
        for name, group in zip(layout.places, groups, strict=True):
            if record["groups"][saved_positions[name]] != group:
                raise Zero3CkptError(
                    f"{name} is in another parameter group than in the saved job. Build the optimizer's groups as "
                    f"that job did. {WEIGHTS_ONLY_REMEDY}"
                )

        records: dict[int, Any] = {}

        def saved_states(name: str, rank: int) -> list[dict[str, Any]]:
            if rank not in records:
                records[rank] = record_in(checkpoint.optimizer_states_of(rank))
            return records[rank]["states"][saved_positions[name]]

        saved_owners, owners = _owners(saved), _owners(layout)
        states = {}
        for position, name in enumerate(layout.places):
            if placement is Placement.SHARDS and saved.ranks != layout.ranks:
                states[position] = _cut_anew(partial(saved_states, name), name, checkpoint, layout)
            elif placement is not Placement.OWNERS:
                states[position] = saved_states(name, checkpoint.home_rank)
            elif owners[name] == checkpoint.rank:
                states[position] = saved_states(name, saved_owners[name])
        on_device = sorted({name for found in records.values() for name in found["on_device"]})
        self._record = record | {"groups": groups, "states": states, "on_device": on_device}
        self._saved = checkpoint.optimizer_states
        self._ranks = layout.ranks

    def shards(self) -> TrainedShards:
        return {}

    def state_dict(self, masters: list[Tensor]) -> dict[str, Any]:
        cut_anew = {
            "optimizer_state_dict": {"state": {}, "param_groups": [], RECORD: self._record},
            "fp32_flat_groups": masters,
            "partition_count": self._ranks,
        }
        return cut_anew | copy.deepcopy(
            {key: value for key, value in self._saved.items() if key not in (*cut_anew, RECORD)}
        )


def _cut_anew(
    states_of: Callable[[int], list[dict[str, Any]]], name: str, checkpoint: Checkpoint, layout: Layout
) -> list[dict[str, Any]]:
    """This rank's shard of one parameter's states, from those of the saved ranks whose shards overlap it."""
    saved_size, size = checkpoint.layout.shard_size(name), layout.shard_size(name)
    if not size:
        return states_of(checkpoint.home_rank)
    start = checkpoint.rank * size
    first = min(start // saved_size, checkpoint.layout.ranks - 1)
    last = min((start + size - 1) // saved_size, checkpoint.layout.ranks - 1)
    sources = [states_of(rank) for rank in range(first, last + 1)]
    states = [dict(state) for state in sources[0]]
    for table, state in enumerate(states):
        for key, value in state.items():
            if type(value) is Tensor and value.shape == (saved_size,):
                own = torch.cat([source[table][key] for source in sources])[start - first * saved_size :][:size]
                state[key] = torch.cat([own, own.new_zeros(size - len(own))])
            elif not (value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | str | None)):
                raise Zero3CkptError(
                    f"The optimizer's state {key!r} cannot be cut anew, because it is neither a scalar nor one plain "
                    f"value for each weight. Resume with the saved number of ranks. {WEIGHTS_ONLY_REMEDY}"
                )
    return states


def _owners(layout: Layout) -> dict[str, int]:
    sizes = [layout.shapes[name].numel() for name in layout.places]
    return dict(zip(layout.places, owners_of(sizes, layout.ranks), strict=True))
