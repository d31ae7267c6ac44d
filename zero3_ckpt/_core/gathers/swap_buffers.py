"""Shards on NVMe, which are read through a small, fixed number of swap buffers."""

from collections.abc import Iterable
from typing import Any

from deepspeed.accelerator import get_accelerator

from zero3_ckpt._core.param import ShardedParam


class SwapBuffers:
    """Fills DeepSpeed's swap buffers ahead of a `Gatherer`'s all-gathers, and hands them back afterwards."""

    def __init__(self, swapper: Any) -> None:
        self._swapper = swapper
        self._read_ahead: dict[ShardedParam, None] = {}

    def read_ahead(self, weights: list[ShardedParam]) -> list[ShardedParam]:
        """Returns those that need no new read, and starts on the rest. Half of the buffers stay free for demand."""
        ready = [weight for weight in weights if not weight.is_swapped_out()]
        spare = max(0, self._swapper.available_swap_in_buffers() - (self._swapper.param_buffer_count + 1) // 2)
        unread = [weight for weight in weights if weight.is_swapped_out()][:spare]
        if unread:
            self._swapper.swap_in([weight.parameter for weight in unread], async_op=True)
            self._read_ahead.update(dict.fromkeys(unread))
        return ready

    def gather_started(self, weights: Iterable[ShardedParam]) -> None:
        for weight in weights:
            self._read_ahead.pop(weight, None)

    def release(self, weights: Iterable[ShardedParam]) -> None:
        """Frees the buffers of gathered weights at once, since a checkpoint may hold more than there are buffers."""
        for weight in weights:
            if not weight.is_on_nvme():
                continue
            parameter = weight.parameter
            if getattr(self._swapper, "use_gds", False):
                # The buffer is on the GPU, and the next read from the drive waits for no stream.
                get_accelerator().current_stream().synchronize()
            if parameter.data_ptr() == parameter.ds_tensor.data_ptr():
                weight.to_gathered(parameter.data.clone())  # A lone CPU rank gathers without copying.
            self._swapper.remove_partition_and_release_buffers([parameter])

    def drop_unused(self) -> None:
        if self._read_ahead:
            self._swapper.synchronize_reads()
            self._swapper.remove_partition_and_release_buffers([weight.parameter for weight in self._read_ahead])
            self._read_ahead.clear()
