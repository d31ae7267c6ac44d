"""Holds this rank's new shards on the host, from when they are read until all ranks are ready to use them."""

from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._checkpoints import nvme
from zero3_ckpt._checkpoints.checkpoint import MASTER, Checkpoint
from zero3_ckpt._checkpoints.layout import Layout
from zero3_ckpt._checkpoints.optimizer_state import OptimizerState
from zero3_ckpt._checkpoints.whole_state import WholeState, is_flat, record_in
from zero3_ckpt._compat import engines
from zero3_ckpt._core.param import weight_of
from zero3_ckpt._errors import Zero3CkptError


class NewShards:
    """The weights, and perhaps the optimizer's state, that a load has read. Only `apply` changes the engine."""

    def __init__(self, engine: engines.Engine, checkpoint: Checkpoint, layout: Layout, loads_optimizer: bool) -> None:
        self._optimizer: engines.Optimizer = engines.optimizer_of(engine)
        self._parameters = {name: parameter for parameter, name in engine.param_names.items()}
        self._layout = layout
        self.optimizer_state: OptimizerState | WholeState | None = None
        if loads_optimizer and (record := record_in(checkpoint.optimizer_states)) and not is_flat(self._optimizer):
            self.optimizer_state = WholeState(checkpoint, layout, self._optimizer, record)
        elif loads_optimizer:
            self.optimizer_state = OptimizerState(checkpoint, layout, self._optimizer)
        self._masters = [self._new_master(sub_group) for sub_group in range(len(layout.sub_groups))]
        saved = checkpoint.layout
        untrained = layout.frozen.keys() & saved.frozen.keys()
        left_alone = {name for name in untrained if is_trained_by_another_engine(self._parameters[name])}
        names = [name for name in layout.shapes if name in saved.shapes and name not in left_alone]
        self._weights = {name: self._new_shard(name) for name in names}

        checkpoint.read_frozen({name: shard for name, shard in self._weights.items() if name in saved.frozen})
        trained = {(name, MASTER): shard for name, shard in self._weights.items() if name in saved.places}
        if self.optimizer_state is not None:
            trained |= self.optimizer_state.shards()
        checkpoint.read_trained(trained)

    @torch.no_grad()
    def apply(self) -> None:
        for name in self._weights.keys() & self._layout.frozen.keys():
            write_shard(self._parameters[name], self._weights[name])
        if self.optimizer_state is None:
            for sub_group in range(len(self._masters)):
                self._write_weights(sub_group)
            return
        state_dict = self.optimizer_state.state_dict(self._masters)
        if self._optimizer.swap_optimizer or self._optimizer.params_in_nvme_and_cpu:
            nvme.load_state_dict(self._optimizer, state_dict)
        else:
            # DeepSpeed takes a state dict for each rank, and looks only at this rank's.
            self._optimizer.load_state_dict([state_dict] * self._layout.ranks, load_from_fp32_weights=True)

    def _new_master(self, sub_group: int) -> Tensor:
        dtype = self._optimizer.fp32_partitioned_groups_flat[sub_group].dtype
        return torch.zeros(self._layout.flat_sizes[sub_group], dtype=dtype, device="cpu")

    def _new_shard(self, name: str) -> Tensor:
        size = self._layout.shard_size(name)
        if name in self._layout.places:
            sub_group, offset = self._layout.places[name]
            return self._masters[sub_group].narrow(0, offset, size)
        shard = self._parameters[name].ds_tensor
        if hasattr(shard, "ds_quant_scale") and not self._parameters[name].requires_grad:
            raise Zero3CkptError(
                f"The frozen {name} cannot be cut anew, because this job has quantized it with "
                "zero_quantized_nontrainable_weights. Resume with the saved number of ranks, or turn that off."
            )
        return torch.zeros(size, dtype=shard.dtype, device="cpu")

    def _write_weights(self, sub_group: int) -> None:
        """Parameters that the checkpoint lacks keep their values."""
        with nvme.changing_master(self._optimizer, sub_group) as master:
            for name in self._layout.sub_groups[sub_group].keys() & self._weights.keys():
                shard = self._weights[name]
                master.data.narrow(0, self._layout.places[name].offset, shard.numel()).copy_(shard)


def is_trained_by_another_engine(parameter: engines.Parameter) -> bool:
    """This is for a parameter that has no master here. As on stock, only that engine's checkpoint restores it."""
    return parameter.requires_grad and bool(weight_of(parameter).trained_by)


def write_shard(parameter: engines.Parameter, values: Tensor) -> None:
    """This is for a parameter that has no master."""
    nvme.shard_of(parameter).copy_(values)
    parameter.ds_secondary_tensor = None  # This is hpZ's copy of the old weight.


def is_packed_away(shard: Any) -> bool:
    """Whether a parameter's `ds_tensor` is something other than its plain values in memory."""
    return shard.final_location == "nvme" or hasattr(shard, "ds_quant_scale")
