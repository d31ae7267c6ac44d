"""Shards on NVMe, which are read through a small, fixed number of swap buffers."""

from collections.abc import Iterable
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus

from zero3_ckpt._weights import Weight


def is_on_nvme(parameter: Any) -> bool:
    return parameter.ds_tensor.final_location == "nvme"


def _is_unread(parameter: Any) -> bool:
    return parameter.ds_tensor.status is PartitionedParamStatus.NOT_AVAILABLE


def read_back(weights: Iterable[Weight]) -> None:
    """DeepSpeed expects a gathered parameter to have its shard in memory, where changes to it go."""
    if unread := [weight.parameter for weight in weights if _is_unread(weight.parameter)]:
        unread[0].nvme_swapper.swap_in(unread, async_op=False)


class SwapBuffers:
    def __init__(self, swapper: Any) -> None:
        self._swapper = swapper
        self._read_ahead: dict[Weight, None] = {}

    def read_ahead(self, weights: list[Weight]) -> list[Weight]:
        """Returns those that need no new read, and starts on the rest. Half of the buffers stay free for demand."""
        ready = [weight for weight in weights if not _is_unread(weight.parameter)]
        spare = max(0, self._swapper.available_swap_in_buffers() - (self._swapper.param_buffer_count + 1) // 2)
        if unread := [weight for weight in weights if _is_unread(weight.parameter)][:spare]:
            self._swapper.swap_in([weight.parameter for weight in unread], async_op=True)
            self._read_ahead.update(dict.fromkeys(unread))
        return ready

    def gather_started(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            self._read_ahead.pop(weight, None)

    def release(self, parameters: Iterable[Any]) -> None:
        """Frees the buffers of gathered parameters at once, since a region may hold more than there are buffers."""
        for parameter in filter(is_on_nvme, parameters):
            if getattr(self._swapper, "use_gds", False):
                # The buffer is on the GPU, and the next read from the drive waits for no stream.
                get_accelerator().current_stream().synchronize()
            if parameter.data_ptr() == parameter.ds_tensor.data_ptr():
                parameter.data = parameter.data.clone()  # A lone CPU rank gathers without copying.
            self._swapper.remove_partition_and_release_buffers([parameter])

    def drop_unused(self) -> None:
        if self._read_ahead:
            self._swapper.synchronize_reads()
            self._swapper.remove_partition_and_release_buffers([weight.parameter for weight in self._read_ahead])
            self._read_ahead.clear()
