"""Reads one rank's new shards out of an ordinary or a universal checkpoint."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from zero3_ckpt._checkpoints import checksums, files, nvme, record, slices
from zero3_ckpt._checkpoints.layout import Layout, Overlap, overlaps
from zero3_ckpt._checkpoints.slices import Slice
from zero3_ckpt._checkpoints.stamp import UNKNOWN, Stamp, count_in, save_id_in
from zero3_ckpt._errors import Zero3CkptError

MASTER = "fp32"  # This stands beside the keys of the optimizer's states, and is also a universal checkpoint's name.
_ANOTHER_SAVE = "it comes from another save"

# The tensors to fill, by the parameter's name and the state's key. Each has the size of the parameter's new shard.
TrainedShards = dict[tuple[str, str], Tensor]


class Checkpoint:
    """An ordinary checkpoint, as one rank of the loading job sees it. It holds the mapped metadata of that rank."""

    def __init__(self, folder: files.Folder, rank: int, current: Layout) -> None:
        """`current` is the layout of the engine that loads it."""
        self.folder = folder
        self.rank = rank
        self.ranks = current.ranks
        first = files.open_model_file(folder.model_file(folder.saved_ranks[0]))
        optimizer_file = self._open_first_optimizer_file()
        optimizer_states = optimizer_file.get("optimizer_state_dict", {})
        self.config = optimizer_file.get("ds_config")
        self.stamp = Stamp.of(first, optimizer_file)
        self.layout = self._read_layout(first, optimizer_states, current)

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
            checksums.check_archive(self.folder.model_file(saved_rank))
            model_states = self._open_model_states(saved_rank)
            if not self.layout.sub_groups:
                continue
            path = self.folder.optimizer_file(saved_rank)
            checksums.check_archive(path)
            contents = self._open_optimizer_file(saved_rank)
            if Stamp.of(model_states, contents).is_of_another_save(self.stamp):
                raise files.foreign_file(path, _ANOTHER_SAVE)
            if expected := record.of(contents).get("swap_checksums"):
                checksums.check_swap_files(self.folder.swap_folder(record.of(contents)["swap_rank"]), expected)

    def optimizer_states_to_compare(self) -> Iterator[dict[str, Any]]:
        return map(self.optimizer_states_of, self.ranks_to_check)

    def optimizer_states_of(self, saved_rank: int) -> dict[str, Any]:
        return self._open_optimizer_file(saved_rank)["optimizer_state_dict"]

    def read_frozen(self, shards: dict[str, Tensor]) -> None:
        wanted = []
        for name, shard in shards.items():
            for overlap in self._overlaps(name):
                path = self.folder.model_file(overlap.saved_rank)
                destination = shard.narrow(0, overlap.start, overlap.length)
                wanted.append(Slice(path, (name,), overlap.saved_start, destination))
        slices.read(wanted, lambda path: record.untrained_tables(files.open_model_file(path))[1])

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
        if self.stamp.save_id != UNKNOWN:
            if save_id_in(states) != self.stamp.save_id:
                raise files.foreign_file(path, _ANOTHER_SAVE)
            return states
        if Stamp.of(states, {}).has_other_counters(self.stamp):
            cause = f"it was saved at step {states['global_steps']}, and they at step {self.stamp.global_steps}"
            raise files.foreign_file(path, cause)
        if self._is_cut_for_other_ranks(states):
            raise files.foreign_file(path, f"they were saved on {self.layout.ranks} ranks, and it on another number")
        return states

    def _open_optimizer_file(self, saved_rank: int) -> dict[str, Any]:
        path = self.folder.optimizer_file(saved_rank)
        contents = files.open_optimizer_file(path)
        if (ranks := contents["optimizer_state_dict"]["partition_count"]) != self.layout.ranks:
            raise files.foreign_file(path, f"it was saved on {ranks} ranks")
        return contents

    def _is_cut_for_other_ranks(self, model_states: dict[str, Any]) -> bool:
        """Its `dp_world_size` may be the client's, so that counts only if the folder or the shards bear it out."""
        ranks = count_in(model_states, "dp_world_size")
        if ranks == self.layout.ranks:
            return False
        fragments = model_states.get("frozen_param_fragments") or {}
        frozen = fragments.keys() & self.layout.frozen.keys()
        has_other_shards = any(fragments[name].numel() != self.layout.shard_size(name) for name in frozen)
        return has_other_shards or ranks - 1 in self.folder.saved_ranks

    def _open_first_optimizer_file(self) -> dict[str, Any]:
        """This is empty if the saved job had no optimizer."""
        if not self.folder.has_optimizer_files:
            return {}
        return files.open_optimizer_file(self.folder.optimizer_file(self.folder.saved_ranks[0]))

    def _read_layout(self, first: dict[str, Any], optimizer_states: dict[str, Any], current: Layout) -> Layout:
        ranks = optimizer_states.get("partition_count", first["dp_world_size"])
        # Without the optimizer's files, the tables alone show whether there was one.
        has_optimizer = bool(optimizer_states) or first.get("param_shapes") is not None
        if layout := Layout.of_model_states(first, ranks, has_optimizer):
            return layout
        for saved_rank in self.folder.saved_ranks[1:2]:  # Only the first rank may have passed a `client_state`.
            second = files.open_model_file(self.folder.model_file(saved_rank))
            if layout := Layout.of_model_states(second, ranks, has_optimizer):
                return layout
        if ranks != current.ranks:
            raise Zero3CkptError(
                "The saved job's client_state has replaced DeepSpeed's param_shapes, frozen_param_shapes or "
                "frozen_param_fragments, or the job had expert parallelism. So the checkpoint cannot be cut anew. "
                f"Resume on {ranks} ranks, and give any such entry another name."
            )
        return current  # DeepSpeed takes this for granted in every load.

    def _open_flat_tensors(self, path: Path) -> dict[str, Any]:
        contents = files.open_optimizer_file(path)
        states = contents["optimizer_state_dict"]
        if self.folder.has_swap_files:
            if self.folder.is_tensor_parallel:
                raise Zero3CkptError(
                    "This checkpoint was saved with both tensor parallelism and NVMe offload. Load it with the same "
                    "number of ranks and the same settings."
                )
            swap_folder = self.folder.swap_folder(record.of(contents).get("swap_rank", files.rank_of(path)))
            nvme.map_swapped_tensors(states, swap_folder, self.layout.flat_sizes)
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
        for path in sorted(self.folder.universal_file().rglob("*.pt"))[self.rank :: self.ranks]:
            checksums.check_archive(path)
        for saved_rank in self.ranks_to_check:
            if self.layout.frozen or saved_rank == self.home_rank:
                checksums.check_archive(self.folder.model_file(saved_rank))
                self._open_model_states(saved_rank)

    def optimizer_states_to_compare(self) -> Iterator[dict[str, Any]]:
        return iter(())

    def _open_first_optimizer_file(self) -> dict[str, Any]:
        return {"optimizer_state_dict": self.optimizer_states}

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
