"""Where ZeRO-3 puts each element of each parameter, in a checkpoint or in an engine.

A parameter is flattened, padded at its end, and cut into one equal shard for each rank. A rank's shards of the
parameters in one sub-group of the optimizer are joined into one flat tensor, as are their optimizer states.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from zero3_ckpt._checkpoints import record
from zero3_ckpt._compat import engines

Shapes = dict[str, torch.Size]


class Place(NamedTuple):
    """Where a trained parameter's shard starts in the optimizer's flat tensors."""

    sub_group: int
    offset: int


class Overlap(NamedTuple):
    """A run of elements that a saved shard and a new shard of one parameter have in common."""

    saved_rank: int
    saved_start: int
    start: int
    length: int


@dataclass(frozen=True)
class Layout:
    """The names and shapes of a model's parameters, and how they are cut. A load compares two of these."""

    ranks: int
    sub_groups: list[Shapes]
    frozen: Shapes  # These are the parameters that are in no sub-group.

    @classmethod
    def of_model_states(cls, states: dict[str, Any], ranks: int, has_optimizer: bool) -> "Layout | None":
        """This is None if the saved job's `client_state` has replaced DeepSpeed's tables of shapes."""
        saved_sub_groups = states.get("param_shapes") if has_optimizer else []
        saved_frozen, fragments = record.untrained_tables(states)
        if not isinstance(saved_sub_groups, list) or not all(map(_is_table, [*saved_sub_groups, saved_frozen])):
            return None
        if not isinstance(fragments, dict) or fragments.keys() != saved_frozen.keys():
            return None
        sub_groups = [dict(shapes) for shapes in saved_sub_groups]
        trained = {name for shapes in sub_groups for name in shapes}
        # A parameter that was frozen in mid-run is saved twice, and its master is the more precise copy.
        frozen = {name: shape for name, shape in saved_frozen.items() if name not in trained}
        return cls(ranks, sub_groups, frozen)

    @classmethod
    def of_engine(cls, engine: engines.Engine) -> "Layout":
        optimizer = engines.optimizer_of(engine)
        names = engine.param_names
        sub_groups = [
            {names[parameter]: parameter.ds_shape for parameter in sub_group}
            for sub_group in (optimizer.fp16_groups if optimizer else [])
        ]
        trained = {name for shapes in sub_groups for name in shapes}
        frozen = {
            name: parameter.ds_shape
            for parameter, name in names.items()
            if name not in trained and hasattr(parameter, "ds_shape")
        }
        return cls(engines.process_group(engine).size(), sub_groups, frozen)

    @cached_property
    def shapes(self) -> Shapes:
        trained = {name: shape for shapes in self.sub_groups for name, shape in shapes.items()}
        return trained | self.frozen

    @cached_property
    def places(self) -> dict[str, Place]:
        places = {}
        for index, shapes in enumerate(self.sub_groups):
            offset = 0
            for name in shapes:
                places[name] = Place(index, offset)
                offset += self.shard_size(name)
        return places

    @cached_property
    def flat_sizes(self) -> list[int]:
        return [sum(map(self.shard_size, shapes)) for shapes in self.sub_groups]

    def shard_size(self, name: str) -> int:
        return _shard_size(self.shapes[name].numel(), self.ranks)


def overlaps(numel: int, saved_ranks: int, rank: int, ranks: int) -> Iterator[Overlap]:
    """The parts of saved shards that make up `rank`'s new shard of a parameter. Padding is left out."""
    saved_size = _shard_size(numel, saved_ranks)
    size = _shard_size(numel, ranks)
    first = rank * size
    end = min(first + size, numel)
    position = first
    while position < end:
        saved_rank, saved_start = divmod(position, saved_size)
        length = min(saved_size - saved_start, end - position)
        yield Overlap(saved_rank, saved_start, position - first, length)
        position += length


def _is_table(shapes: Any) -> bool:
    return isinstance(shapes, dict) and all(isinstance(shape, torch.Size) for shape in shapes.values())


def _shard_size(numel: int, ranks: int) -> int:
    return (numel + ranks - 1) // ranks
