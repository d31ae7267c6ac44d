"""Changes the dtype of one sharded parameter, and of its shard. See [Note: casts]."""

from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._compat.torch_internals import get_data, outside_modes, set_data
from zero3_ckpt._core import masters, readback

LASTING = "_zero3_ckpt_own_dtype"  # Until a parameter is sharded, this attribute holds what will be its `lasting`.


class Casts:
    """What one `ShardedParam` has been cast to. `optimizers` are those that have a master copy of it."""

    def __init__(self, parameter: Any) -> None:
        self._parameter = parameter
        self.original: torch.dtype = parameter.ds_tensor.dtype
        self.lasting: torch.dtype | None = vars(parameter).pop(LASTING, None)  # All ranks have cast it to this.
        self.before_lone_cast: Tensor | None = None  # Its `.data` before a cast that only this rank has made.

    @outside_modes
    def cast(self, dtype: torch.dtype) -> None:
        """Casts the parameter, gathered or empty. The shard keeps its dtype."""
        set_data(self._parameter, get_data(self._parameter).to(dtype))

    def cast_alone(self, dtype: torch.dtype, old_data: Tensor) -> None:
        """The other ranks have not made this cast."""
        self.cast(dtype)  # A gather for an uneven rank may have taken it back.
        if self.before_lone_cast is None:
            self.before_lone_cast = old_data

    @outside_modes
    def take_back_lone_cast(self) -> None:
        """Call this before ranks exchange its values. Elements that were not edited since get their old bits."""
        old, data = self.before_lone_cast, get_data(self._parameter)
        self.before_lone_cast = None
        if old is not None and old.shape == data.shape:
            set_data(self._parameter, torch.where(old.to(data.dtype) == data, old, data.to(old.dtype)))

    def cast_shard(self, dtype: torch.dtype, optimizers: Iterable[Any]) -> None:
        self.lasting = dtype
        self.before_lone_cast = None
        self.cast(dtype)
        self._replace_shard(self._parameter.ds_tensor, dtype, self._places(optimizers))

    def forget(self) -> None:
        self.original = self._parameter.ds_tensor.dtype
        self.lasting = None

    @outside_modes
    def restore(self, optimizers: Iterable[Any]) -> None:
        """Gives it the dtype of the last cast that all ranks made, if an optimizer has put its shard back."""
        shard = self._parameter.ds_tensor
        if self.lasting is not None and shard.dtype != self.lasting:
            places = self._places(optimizers)
            # Of several optimizers, the one that has the shard has the newest master.
            owners = [optimizer for optimizer, place in places.items() if place.data_ptr() == shard.data_ptr()]
            self._replace_shard(masters.read(owners[0], self._parameter) if owners else shard, self.lasting, places)
            self.cast(self.lasting)

    def _replace_shard(self, values: Tensor, dtype: torch.dtype, places: dict[Any, Tensor]) -> None:
        shard = self._parameter.ds_tensor
        if shard.dtype == dtype:
            return
        if fitting := [place for place in places.values() if place.dtype == dtype]:
            target = fitting[-1]  # A shard that is cast back returns to the optimizer's buffer.
        else:
            is_pinned = not get_accelerator().on_accelerator(shard) and shard.is_pinned()
            target = shard.new_empty(shard.shape, dtype=dtype, pin_memory=is_pinned)
        set_data(shard, target.copy_(readback.to_device(values, target.device)))
        self._parameter.ds_secondary_tensor = None  # This is the copy that DeepSpeed's own hpZ keeps.

    def _places(self, optimizers: Iterable[Any]) -> dict[Any, Tensor]:
        """Its shard's place in the flat buffer of each optimizer."""
        places = {optimizer: masters.place_in_flat_buffer(optimizer, self._parameter) for optimizer in optimizers}
        return {optimizer: place for optimizer, place in places.items() if place is not None}
