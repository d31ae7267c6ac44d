"""Builds the state dict that this rank's ZeRO optimizer would have saved, had it been in the saved job."""

import copy
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._checkpoints import nvme
from zero3_ckpt._checkpoints.checkpoint import Checkpoint, TrainedShards
from zero3_ckpt._checkpoints.layout import Layout
from zero3_ckpt._compat import engines
from zero3_ckpt._errors import Zero3CkptError

WEIGHTS_ONLY_REMEDY = "To load the weights without the optimizer's state, pass load_optimizer_states=False."
_SAME_RANKS_REMEDY = f"Resume with the saved number of ranks and the same sub_group_size. {WEIGHTS_ONLY_REMEDY}"


class OptimizerState:
    """The torch optimizer's state, cut for this rank. A load checks it, has it read, and then applies it.

    A state is either a tensor with one element for each element of the sub-group, such as Adam's moments, or a
    scalar, such as its step count. The first kind is cut like the weights. The second has to be the same on all saved
    ranks, and in all the saved sub-groups from which a new one is made.
    """

    def __init__(self, checkpoint: Checkpoint, layout: Layout, optimizer: engines.Optimizer) -> None:
        self._checkpoint = checkpoint
        self._layout = layout
        self._optimizer = optimizer
        saved = checkpoint.optimizer_states["optimizer_state_dict"]
        if saved.keys() != {"state", "param_groups"}:
            raise Zero3CkptError(
                f"The optimizer's state cannot be cut anew, because it has a format of its own. {_SAME_RANKS_REMEDY}"
            )
        self._saved_groups: list[dict[str, Any]] = saved["param_groups"]
        self._saved_states: dict[int, dict[str, Any]] = saved["state"]
        self._check_ranks_agree()
        self.group_order = self._match_groups()
        self.states = [self._new_state(index) for index in range(len(layout.sub_groups))]

    @property
    def saved_group_count(self) -> int:
        return len(self._saved_groups)

    def shards(self) -> TrainedShards:
        """The parts of the new states that have to be read from the files."""
        shards = {}
        for name, (sub_group, offset) in self._layout.places.items():
            saved_sub_group = self._checkpoint.layout.places[name].sub_group
            for key in self._elementwise_keys(saved_sub_group):
                shards[name, key] = self.states[sub_group][key].narrow(0, offset, self._layout.shard_size(name))
        return shards

    def state_dict(self, masters: list[Tensor]) -> dict[str, Any]:
        saved = self._checkpoint.optimizer_states
        groups = [copy.deepcopy(self._saved_groups[index]) for index in self.group_order]
        for group in groups:
            group["params"] = []
        for sub_group in range(len(self.states)):
            groups[self._optimizer.sub_group_to_group_id[sub_group]]["params"].append(sub_group)
        states = {index: state for index, state in enumerate(self.states) if state}
        # Other keys belong to no parameter, as MADGRAD's step count does.
        states |= copy.deepcopy({key: value for key, value in self._saved_states.items() if not isinstance(key, int)})
        cut_anew = {
            "optimizer_state_dict": {"state": states, "param_groups": groups},
            "fp32_flat_groups": masters,
            "partition_count": self._layout.ranks,
        }
        return cut_anew | copy.deepcopy({key: value for key, value in saved.items() if key not in cut_anew})

    def _match_groups(self) -> list[int]:
        """For each parameter group, the saved group that had its parameters, and so has its rate and decay."""
        saved_group_of = {
            sub_group: index for index, group in enumerate(self._saved_groups) for sub_group in group["params"]
        }
        found: dict[int, tuple[int, str]] = {}
        for name, place in self._layout.places.items():
            group = self._optimizer.sub_group_to_group_id[place.sub_group]
            saved_group = saved_group_of[self._checkpoint.layout.places[name].sub_group]
            first_saved_group, first_name = found.setdefault(group, (saved_group, name))
            if saved_group != first_saved_group:
                raise Zero3CkptError(
                    f"{first_name} and {name} are in one parameter group, but the checkpoint has them in two. Build "
                    f"the optimizer's groups as the saved job did. {WEIGHTS_ONLY_REMEDY}"
                )
        last = len(self._saved_groups) - 1
        groups = range(len(self._optimizer.optimizer.param_groups))
        return [found[group][0] if group in found else min(group, last) for group in groups]

    def _new_state(self, sub_group: int) -> dict[str, Any]:
        saved_places = self._checkpoint.layout.places
        first, *others = self._layout.sub_groups[sub_group]
        source = saved_places[first].sub_group
        summary = self._summary(self._saved_states, source)
        for name in others:
            other = saved_places[name].sub_group
            if other != source and self._summary(self._saved_states, other) != summary:
                raise Zero3CkptError(
                    f"The optimizer's state cannot be cut anew: {first} and {name} now share a sub-group, but were "
                    f"saved with different states or step counts. {_SAME_RANKS_REMEDY}"
                )
        state = {}
        elementwise = self._elementwise_keys(source)
        for key, value in self._saved_states.get(source, {}).items():
            if key in elementwise:
                state[key] = torch.zeros(self._layout.flat_sizes[sub_group], dtype=value.dtype, device="cpu")
            else:
                state[key] = copy.deepcopy(value)  # Sub-groups must not share a step count, which grows in place.
        return state

    def _check_ranks_agree(self) -> None:
        sub_groups = range(len(self._checkpoint.layout.sub_groups))
        expected = [self._summary(self._saved_states, index) for index in sub_groups]
        for other in self._checkpoint.optimizer_states_to_compare():
            for index in sub_groups:
                found = self._summary(other["optimizer_state_dict"]["state"], index)
                if differences := sorted({key for key, _ in found.items() ^ expected[index].items()}):
                    raise Zero3CkptError(
                        f"The optimizer's state {differences[0]!r} cannot be cut anew, because it differs between the "
                        "saved ranks. Either the files come from different saves, and you need an earlier checkpoint. "
                        f"Or the state describes a whole shard. {_SAME_RANKS_REMEDY}"
                    )

    def _elementwise_keys(self, sub_group: int) -> list[str]:
        state = self._saved_states.get(sub_group, {})
        return [key for key, value in state.items() if self._is_elementwise(value, sub_group)]

    def _is_elementwise(self, value: Any, sub_group: int) -> bool:
        if type(value) is not Tensor:
            return False  # A subclass, such as a quantized state, is more than its elements.
        if self._checkpoint.folder.has_swap_files and nvme.is_swapped_out(value):
            return True
        return value.shape == (self._checkpoint.layout.flat_sizes[sub_group],)

    def _summary(self, states: dict[int, dict[str, Any]], sub_group: int) -> dict[str, Any]:
        """A saved sub-group's scalars, and the dtype of each elementwise state. It refuses any other kind."""
        summary: dict[str, Any] = {}
        for key, value in states.get(sub_group, {}).items():
            if self._is_elementwise(value, sub_group):
                summary[key] = value.dtype
            elif isinstance(value, Tensor) and value.numel() == 1:
                summary[key] = value.item()
            elif isinstance(value, int | float | str | None):
                summary[key] = value
            else:
                raise Zero3CkptError(
                    f"The optimizer's state {key!r} cannot be cut anew, because it is neither a scalar nor one plain "
                    f"value for each weight. Quantized and factored optimizers keep such states. {_SAME_RANKS_REMEDY}"
                )
        return summary
