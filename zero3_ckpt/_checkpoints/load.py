"""Stands in for `engine.load_checkpoint`.

Every load is checked first. If the checkpoint is cut as the engine is, DeepSpeed then loads it. Otherwise each rank
reads its own new shards, and the engine changes only once all ranks have theirs.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zero3_ckpt._checkpoints import checks, files, leftovers, nvme, record, unsharded, whole_state
from zero3_ckpt._checkpoints.checkpoint import Checkpoint, UniversalCheckpoint
from zero3_ckpt._checkpoints.consensus import Consensus
from zero3_ckpt._checkpoints.layout import Layout
from zero3_ckpt._checkpoints.optimizer_state import OptimizerState
from zero3_ckpt._checkpoints.shards import NewShards, is_packed_away, is_trained_by_another_engine, write_shard
from zero3_ckpt._checkpoints.stamp import Stamp, count_in
from zero3_ckpt._compat import engines, writers
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._patches import patch

Result = tuple[str | None, dict[str, Any] | None]  # The path of the model file, and the client's state.
_left_to_stock: dict[engines.Engine, "Load"] = {}  # The loads that DeepSpeed is carrying out now.


@dataclass(frozen=True)
class Request:
    """The arguments of `load_checkpoint`, under DeepSpeed's names and in its order."""

    load_dir: str | PathLike[str]
    tag: str | int | None = None
    load_module_strict: bool = True
    load_optimizer_states: bool = True
    load_lr_scheduler_states: bool = True
    load_module_only: bool = False
    custom_load_fn: Callable[..., Any] | None = None


def load_checkpoint(engine: engines.Engine, stock_load: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    if not writers.saves_to_files(engine):
        return stock_load(*args, **kwargs)
    request = Request(*args, **kwargs)
    consensus = Consensus(engine, "The checkpoint was not loaded.")
    leftover = leftovers.find(Path(request.load_dir), None if request.tag is None else str(request.tag), consensus)
    if request.tag is None and engine.load_universal_checkpoint():
        leftover = None  # This asks for what `latest_universal` names.
    with ExitStack() as cleanup:
        with consensus.all_or_none():
            if leftover is not None:
                load_dir = cleanup.enter_context(leftovers.linked(leftover))
                request = replace(request, load_dir=load_dir, tag=leftovers.LINKED_TAG)
        path, client_state = Load(engine, request, consensus).run(stock_load)
    if client_state is not None:
        client_state.pop(record.KEY, None)
    if leftover is not None and path is not None:
        path = str(leftover.tag_folder / Path(path).name)
    return path, client_state


def module_loaded(engine: engines.Engine, checkpoint: dict[str, Any]) -> None:
    """Call this after `engine.load_module_state_dict`."""
    if engine in _left_to_stock:
        _left_to_stock[engine].restore_untrained(checkpoint)


class Load:
    """One call of `load_checkpoint` on one rank. It decides who loads the checkpoint, and orders the steps."""

    def __init__(self, engine: engines.Engine, request: Request, consensus: Consensus) -> None:
        self._engine = engine
        self._request = request
        self._consensus = consensus
        self._layout = Layout.of_engine(engine)
        self._group = engines.process_group(engine)
        wants_optimizer = request.load_optimizer_states and not request.load_module_only
        self._loads_optimizer = wants_optimizer and engines.optimizer_of(engine) is not None

    def run(self, stock_load: Callable[..., Result]) -> Result:
        with self._consensus.all_or_none():
            tag = self._latest_tag() if self._request.tag is None else str(self._request.tag)
            checkpoint = None if tag is None else self._open(tag)
            is_for_stock = checkpoint is None or self._can_stock_load(checkpoint)
        self._check_ranks_see_the_same(checkpoint)
        if checkpoint is not None:
            checks.warn_of_unsaved_parameters(checkpoint.layout, self._layout, checkpoint.model_states)
            if self._loads_optimizer:
                checks.warn_if_batch_size_changed(self._engine, checkpoint)
            if not self._consensus.is_true_everywhere(is_for_stock):
                return self._cut_anew(checkpoint)
        result = self._let_stock_load(stock_load, tag)
        if checkpoint is not None and checkpoint.folder.has_swap_files and self._loads_optimizer:
            self._complete_optimizer_on_nvme(checkpoint)
        return result

    def _let_stock_load(self, stock_load: Callable[..., Result], tag: str | None) -> Result:
        with ExitStack() as undo, unsharded.buffers_restored_on_error(self._engine.module):
            _left_to_stock[self._engine] = self
            undo.callback(_left_to_stock.pop, self._engine)
            patch(undo, self._engine, "engine._get_mp_rank_zero_checkpoint_names", self._name_only_own_file)
            if writers.has_fast_writer(self._engine):
                patch(undo, self._engine.checkpoint_engine, "checkpoint_engine.load", writers.load_whole_pickle)
            return stock_load(**vars(self._request) | {"tag": tag})

    def _complete_optimizer_on_nvme(self, checkpoint: Checkpoint) -> None:
        """DeepSpeed only copies swap files. That misses small sub-groups, scalars, and a new engine's states."""
        optimizer = self._engine.optimizer
        states = checkpoint.optimizer_states
        swap_folder = checkpoint.folder.swap_folder(writers.storage_rank(self._engine))
        optimizer.checkpoint_event_prologue()
        with self._consensus.all_or_none():
            nvme.map_swapped_tensors(states, swap_folder, optimizer.fp16_partitioned_groups_flat_numel)
            nvme.load_state_dict(optimizer, states)
        optimizer.checkpoint_event_epilogue()

    def restore_untrained(self, checkpoint: dict[str, Any]) -> None:
        """Of the parameters that have no master, DeepSpeed restores only those that are frozen and in memory."""
        _, shards = record.untrained_tables(checkpoint)
        swapped = record.swapped_shards(checkpoint).keys() & self._layout.frozen.keys()
        missed = {name: parameter for parameter, name in self._engine.param_names.items() if name in swapped}
        for name, parameter in (missed | engines.trainable_outside_optimizer(self._engine)).items():
            is_saved = name in shards and shards[name].numel() == parameter.ds_tensor.ds_numel
            if is_saved and not is_trained_by_another_engine(parameter):
                write_shard(parameter, shards[name])

    def _name_only_own_file(self, name_files: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        """DeepSpeed reads only this rank's file, but newer releases want the others too, which a node may lack."""
        names = name_files(*args, **kwargs)
        return [names[self._group.rank()]] * len(names) if len(names) == self._group.size() else names

    def _latest_tag(self) -> str | None:
        name = "latest_universal" if self._engine.load_universal_checkpoint() else files.LATEST
        return files.read_tag(Path(self._request.load_dir, name))

    def _open(self, tag: str) -> Checkpoint | None:
        """Returns None for a universal checkpoint that needs DeepSpeed's knowledge of other kinds of parallelism."""
        engine = self._engine
        has_part_of_model = engine.mp_world_size > 1 and self._group.size() < dist.get_world_size()
        tensor_parallel_rank = engine.mpu.get_model_parallel_rank() if has_part_of_model else None
        folder = files.Folder(Path(self._request.load_dir, tag), tensor_parallel_rank, engine.bfloat16_enabled())
        has_other_parallelism = folder.is_tensor_parallel or has_part_of_model or engine.has_moe_layers
        is_plain_stage_3 = folder.is_stage_3 and not has_other_parallelism
        # A checkpoint that was converted in place is of both kinds.
        prefers_universal = engine.load_universal_checkpoint() or not folder.has_optimizer_files
        is_universal = folder.has_universal_files and prefers_universal
        if is_universal and not is_plain_stage_3:
            return None
        if not folder.is_stage_3:
            raise Zero3CkptError(
                f"{folder.path} is not a ZeRO-3 checkpoint: it has no zero_pp_rank_*_model_states.pt. Check the "
                "tag or the `latest` file. Convert a checkpoint of another stage with DeepSpeed's ds_to_universal."
            )
        if folder.is_tensor_parallel and not has_part_of_model:
            raise Zero3CkptError(
                f"{folder.path} was saved with tensor parallelism, which this job does not use. Convert it with "
                "DeepSpeed's ds_to_universal."
            )
        kind = UniversalCheckpoint if is_universal else Checkpoint
        checkpoint = kind(folder, self._group.rank(), self._layout)
        checkpoint.check_files()
        if self._request.custom_load_fn is None:
            checks.check_shapes(checkpoint.layout, self._layout)
        if self._loads_optimizer and checkpoint.layout.sub_groups:
            whole_state.check_optimizer(engine.optimizer, checkpoint.optimizer_states)
        return checkpoint

    def _can_stock_load(self, checkpoint: Checkpoint) -> bool:
        engine = self._engine
        request = self._request
        saved = checkpoint.layout
        if engine.has_moe_layers:
            return True  # Only DeepSpeed knows which experts a rank has.
        is_universal = isinstance(checkpoint, UniversalCheckpoint) or engine.load_universal_checkpoint()
        if is_universal or saved.ranks != self._layout.ranks:
            return False
        if count_in(checkpoint.model_states, "dp_world_size") != saved.ranks:
            return False  # It is the client's, which DeepSpeed would take for its own.
        if not request.load_optimizer_states and request.custom_load_fn is not None:
            return True  # Older releases hand this function the whole weights, which it may fit to another model.
        if engines.optimizer_of(engine) is None or not checks.is_cut_alike(saved, self._layout):
            return False
        if checkpoint.folder.has_swap_files != engine.zero_nvme_offload_optimizer():
            return False
        has_weights_on_nvme = any(flat is None for flat in engine.optimizer.fp16_partitioned_groups_flat)
        if has_weights_on_nvme and not checkpoint.folder.has_swap_files:
            return False  # DeepSpeed would look for them in memory.
        if not self._has_all_that_are_frozen_now(checkpoint):
            return False
        if self._loads_optimizer or saved.places.keys() != self._layout.places.keys():
            return True
        if any(is_packed_away(p.ds_tensor) for p, name in engine.param_names.items() if name in self._layout.frozen):
            return True
        # Older releases load no trained weight for `load_module_only` alone. Without the optimizer's state, they
        # take the weights from the latest tag, whichever was asked for, and cannot read them from swap files.
        is_latest = checkpoint.folder.path.name == self._latest_tag()
        return is_latest and not request.load_optimizer_states and not checkpoint.folder.has_swap_files

    def _has_all_that_are_frozen_now(self, checkpoint: Checkpoint) -> bool:
        """DeepSpeed fails on one that its own table lacks, and knows nothing of those in the patch's record."""
        frozen_now = {name for parameter, name in self._engine.param_names.items() if not parameter.requires_grad}
        fragments = checkpoint.model_states.get("frozen_param_fragments")
        if fragments is None:
            return frozen_now.isdisjoint(checkpoint.layout.frozen)
        return frozen_now <= fragments.keys()

    def _check_ranks_see_the_same(self, checkpoint: Checkpoint | None) -> None:
        seen = [0, *Stamp()] if checkpoint is None else [checkpoint.layout.ranks, *checkpoint.stamp]
        (fewest_ranks, *lowest), (most_ranks, *highest) = self._consensus.extremes(seen)
        if fewest_ranks != most_ranks or Stamp(*lowest).is_of_another_save(Stamp(*highest)):
            raise Zero3CkptError(
                f"The checkpoint was not loaded, because the ranks find different ones in {self._request.load_dir}. "
                "Pass all ranks the same tag, and see that every node has the same files, `latest` among them."
            )

    def _cut_anew(self, checkpoint: Checkpoint) -> Result:
        engine = self._engine
        request = self._request
        with self._consensus.all_or_none():
            checks.check_shapes(checkpoint.layout, self._layout)
            checks.check_names(checkpoint.layout, self._layout, self._loads_optimizer)
            model_states = unsharded.copy_out(checkpoint.model_states)
            shards = NewShards(engine, checkpoint, self._layout, self._loads_optimizer)
            self._prepare_schedule(model_states, shards)

        # As on DeepSpeed, a universal checkpoint may lack the frozen weights without being loaded leniently.
        lacks_frozen = isinstance(checkpoint, UniversalCheckpoint) and model_states.get("frozen_param_shapes") is None
        is_strict = request.load_module_strict and not lacks_frozen
        offload: engines.Offload = engines.offload_of(engine)
        offload.partition_all_parameters()
        try:
            with unsharded.buffers_restored_on_error(engine.module), self._consensus.all_or_none():
                engine.load_module_state_dict(model_states, is_strict, request.custom_load_fn)
            shards.apply()
        finally:
            if optimizer := engines.optimizer_of(engine):
                optimizer.checkpoint_event_epilogue()

        engine.loaded_checkpoint_dp_world_size = checkpoint.layout.ranks
        if not request.load_module_only:
            unsharded.restore_progress(engine, model_states, request.load_lr_scheduler_states)
        client_state = unsharded.client_state(
            model_states, request.load_module_only, request.load_lr_scheduler_states, request.load_optimizer_states
        )
        return str(checkpoint.folder.model_file(checkpoint.home_rank)), client_state

    def _prepare_schedule(self, model_states: dict[str, Any], shards: NewShards) -> None:
        request = self._request
        if request.load_module_only or not request.load_lr_scheduler_states or self._engine.lr_scheduler is None:
            return
        if model_states["lr_scheduler"] is None:
            raise Zero3CkptError("The saved job had no scheduler. Pass load_lr_scheduler_states=False.")
        state = shards.optimizer_state
        if isinstance(state, OptimizerState) and state.group_order != list(range(state.saved_group_count)):
            unsharded.reorder_schedule(model_states["lr_scheduler"], state.group_order)
