"""Holds this rank's new shards on the host, from when they are read until all ranks are ready to use them."""

from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._checkpoints import nvme
from zero3_ckpt._checkpoints.checkpoint import MASTER, Checkpoint
from zero3_ckpt._checkpoints.layout import Layout
from zero3_ckpt._checkpoints.optimizer_state import OptimizerState
from zero3_ckpt._compat import engines
from zero3_ckpt._errors import Zero3CkptError


class NewShards:
    """The weights, and perhaps the optimizer's state, that a load has read. Only `apply` changes the engine."""

    def __init__(self, engine: engines.Engine, checkpoint: Checkpoint, layout: Layout, loads_optimizer: bool) -> None:
        self._optimizer: engines.Optimizer = engines.optimizer_of(engine)
        self._parameters = {name: parameter for parameter, name in engine.param_names.items()}
        self._layout = layout
        self.optimizer_state = OptimizerState(checkpoint, layout, self._optimizer) if loads_optimizer else None
        self._masters = [self._new_master(sub_group) for sub_group in range(len(layout.sub_groups))]
        self._weights = {name: self._new_shard(name) for name in layout.shapes if name in checkpoint.layout.shapes}

        saved = checkpoint.layout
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
                self._write_sub_group(sub_group, state=None)
            return
        state_dict = self.optimizer_state.state_dict(self._masters)
        if self._optimizer.swap_optimizer or self._optimizer.params_in_nvme_and_cpu:
            self._load_with_nvme(state_dict)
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
        if is_packed_away(shard) and not self._parameters[name].requires_grad:
            raise Zero3CkptError(
                f"The frozen {name} cannot be cut anew, because this job keeps it on NVMe or has quantized it with "
                "zero_quantized_nontrainable_weights. Resume with the saved number of ranks, or turn that off."
            )
        return torch.zeros(size, dtype=shard.dtype, device="cpu")

    def _load_with_nvme(self, state_dict: dict[str, Any]) -> None:
        """DeepSpeed restores such an optimizer only by copying swap files, which fit only the saved ranks."""
        optimizer = self._optimizer
        for key in ("loss_scaler", "dynamic_loss_scale", "overflow"):
            setattr(optimizer, key, state_dict[key])
        optimizer._set_fp32_optimizer_param_groups()
        optimizer.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        optimizer._clear_fp32_optimizer_param_groups()
        # The swapper would overwrite any state that it sees with its old files, so each stays hidden until its turn.
        states = [optimizer.optimizer.state.pop(master, {}) for master in optimizer.fp32_partitioned_groups_flat]
        if optimizer.swap_optimizer:
            optimizer.optimizer_swapper.purge_state()
        for sub_group, state in enumerate(states):
            self._write_sub_group(sub_group, state)

    def _write_sub_group(self, sub_group: int, state: dict[str, Any] | None) -> None:
        """Changes the masters as a step does. Parameters that the checkpoint lacks keep their values."""
        optimizer = self._optimizer
        master = optimizer.fp32_partitioned_groups_flat[sub_group]
        is_on_nvme = optimizer._swappable_optimizer_subgroup(sub_group)
        if is_on_nvme:
            optimizer._optimizer_states_and_gradient_swap_in(sub_group, set())
        for name in self._layout.sub_groups[sub_group].keys() & self._weights.keys():
            shard = self._weights[name]
            master.data.narrow(0, self._layout.places[name].offset, shard.numel()).copy_(shard)
        if state:
            optimizer.optimizer.state[master] = state
        optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)
        if is_on_nvme:
            optimizer._optimizer_states_and_gradient_swap_out(sub_group, set())


def write_shard(parameter: engines.Parameter, values: Tensor) -> None:
    """This is for a parameter that has no master."""
    nvme.shard_of(parameter).copy_(values)
    parameter.ds_secondary_tensor = None  # This is hpZ's copy of the old weight.


def is_packed_away(shard: Any) -> bool:
    """Whether a parameter's `ds_tensor` is something other than its plain values in memory."""
    return shard.final_location == "nvme" or hasattr(shard, "ds_quant_scale")
