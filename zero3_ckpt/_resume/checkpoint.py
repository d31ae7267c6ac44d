"""Reads one rank's new shards out of an ordinary or a universal checkpoint."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._resume import files, nvme, slices
from zero3_ckpt._resume.layout import Layout, Overlap, overlaps
from zero3_ckpt._resume.slices import Slice

MASTER = "fp32"  # This stands beside the keys of the optimizer's states, and is also a universal checkpoint's name.

# The tensors to fill, by the parameter's name and the state's key. Each has the size of the parameter's new shard.
TrainedShards = dict[tuple[str, str], Tensor]


class Checkpoint:
    """An ordinary checkpoint, as one rank of the loading job sees it. It holds the mapped metadata of that rank."""

    def __init__(self, folder: files.Folder, rank: int, ranks: int) -> None:
        self.folder = folder
        self.rank = rank
        self.ranks = ranks
        first = files.open_model_file(folder.first_model_file())
        self.layout = Layout.of_model_states(first)
        self.global_steps: int = first["global_steps"]

    @property
    def ranks_to_check(self) -> range:
        """The saved ranks are dealt out, so that each file is checked once and not once for each new rank."""
        return range(self.rank, self.layout.ranks, self.ranks)

    @property
    def home_rank(self) -> int:
        """The saved rank from which this one takes what is not sharded: buffers, counters and the client's state."""
        return self.rank % self.layout.ranks

    @cached_property
    def model_states(self) -> dict[str, Any]:
        return self._open_model_states(self.home_rank)

    @cached_property
    def optimizer_states(self) -> dict[str, Any]:
        """The state dict of one saved rank's ZeRO optimizer. If the ranks have changed, all use the same one."""
        return self.optimizer_states_of(self.rank if self.ranks == self.layout.ranks else 0)

    def check_files(self) -> None:
        for saved_rank in self.ranks_to_check:
            self._open_model_states(saved_rank)
            if self.layout.sub_groups:
                self.optimizer_states_of(saved_rank)

    def optimizer_states_to_compare(self) -> Iterator[dict[str, Any]]:
        return map(self.optimizer_states_of, self.ranks_to_check)

    def optimizer_states_of(self, saved_rank: int) -> dict[str, Any]:
        path = self.folder.optimizer_file(saved_rank)
        states = files.open_optimizer_file(path)
        if states["partition_count"] != self.layout.ranks:
            raise files.foreign_file(path, f"it was saved on {states['partition_count']} ranks")
        return states

    def read_frozen(self, shards: dict[str, Tensor]) -> None:
        wanted = []
        for name, shard in shards.items():
            for overlap in self._overlaps(name):
                path = self.folder.model_file(overlap.saved_rank)
                destination = shard.narrow(0, overlap.start, overlap.length)
                wanted.append(Slice(path, ("frozen_param_fragments", name), overlap.saved_start, destination))
        slices.read(wanted, files.open_model_file)

    def read_trained(self, shards: TrainedShards) -> None:
        wanted = []
        for (name, key), shard in shards.items():
            sub_group, offset = self.layout.places[name]
            is_master = key == MASTER
            keys = ("fp32_flat_groups", sub_group) if is_master else ("optimizer_state_dict", "state", sub_group, key)
            for overlap in self._overlaps(name):
                path = self.folder.optimizer_file(overlap.saved_rank)
                destination = shard.narrow(0, overlap.start, overlap.length)
                wanted.append(Slice(path, keys, offset + overlap.saved_start, destination))
        slices.read(wanted, self._open_flat_tensors)

    def _overlaps(self, name: str) -> Iterator[Overlap]:
        return overlaps(self.layout.shapes[name].numel(), self.layout.ranks, self.rank, self.ranks)

    def _open_model_states(self, saved_rank: int) -> dict[str, Any]:
        path = self.folder.model_file(saved_rank)
        states = files.open_model_file(path)
        if (states["dp_world_size"], states["global_steps"]) != (self.layout.ranks, self.global_steps):
            cause = f"it was saved on {states['dp_world_size']} ranks at step {states['global_steps']}"
            raise files.foreign_file(path, f"{cause}, and they on {self.layout.ranks} at step {self.global_steps}")
        return states

    def _open_flat_tensors(self, path: Path) -> dict[str, Any]:
        states = files.open_optimizer_file(path)
        if self.folder.has_swap_files:
            nvme.map_swapped_tensors(states, self.folder.swap_folder(path), self.layout.flat_sizes)
        if [flat.numel() for flat in states["fp32_flat_groups"]] != self.layout.flat_sizes:
            raise files.foreign_file(path, "its masters do not have the sizes of the saved parameters")
        return states


class UniversalCheckpoint(Checkpoint):
    """What `ds_to_universal` makes of a ZeRO-3 checkpoint.

    It has a file for each state of each trained parameter. Frozen weights stay in copies of the ranks' model files.
    """

    @property
    def home_rank(self) -> int:
        return 0

    @cached_property
    def optimizer_states(self) -> dict[str, Any]:
        return files.open_file(self.folder.universal_file("optimizer_state.pt"))

    def check_files(self) -> None:
        for saved_rank in self.ranks_to_check if self.layout.frozen else ():
            self._open_model_states(saved_rank)

    def optimizer_states_to_compare(self) -> Iterator[dict[str, Any]]:
        return iter(())

    def read_trained(self, shards: TrainedShards) -> None:
        wanted = []
        for (name, key), shard in shards.items():
            path = self.folder.universal_file(name, f"{key}.pt")
            if key not in (MASTER, "exp_avg", "exp_avg_sq"):
                raise Zero3CkptError(
                    f"The conversion to a universal checkpoint left out the optimizer's state {key!r}. Load the "
                    "checkpoint from which it was made, which needs no conversion."
                )
            for overlap in overlaps(self.layout.shapes[name].numel(), 1, self.rank, self.ranks):
                wanted.append(Slice(path, (), overlap.saved_start, shard.narrow(0, overlap.start, overlap.length)))
        slices.read(wanted, files.open_file)
