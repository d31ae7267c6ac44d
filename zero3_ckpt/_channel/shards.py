"""Sends this rank's shards to a rank that reads a weight alone.

[Note: reading alone]
The hub asks every rank's thread for its shard, whatever that rank's program is doing. So a lone read uses none of the
program's groups, streams or pinned memory. The hub holds one weight at a time, and other ranks one shard.

That thread only copies from the device, and computes on the host. CUDA loads a kernel at its first launch, and waits
for the running ones to do so. One of those may be a collective that waits for the reader.
"""

import asyncio
import time
import weakref
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._channel.link import ChannelError
from zero3_ckpt._channel.progress import LONGEST_CHANGE, Progress
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.param import weight_of

# torch has a pool of 32 streams for each priority, and hands each stream out again and again. NCCL draws from the pools
# of 0 and -3, and programs from those of 0 and -1. So nothing that waits for a collective shares a stream of this one.
_STREAM_PRIORITY = -2
# The parameters that other ranks may read, by their `ds_id`. They outlive the process group that they were sharded in.
served: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Provider(Protocol):
    """Has other sharded tensors than weights. See [Note: sharded tensors]."""

    version: int

    def serve(self, what: str, *arguments: Any, on_host: bool = False) -> Tensor | None:
        """This rank's part of the answer."""


providers: weakref.WeakValueDictionary[str, Provider] = weakref.WeakValueDictionary()


class ShardServer:
    """Copies this rank's shards to the host, on the channel's thread."""

    def __init__(self, rank: int, ranks: tuple[int, ...], progress: Progress) -> None:
        self._rank = rank
        self._place = (ranks.index(rank), len(ranks))
        self._progress = progress
        self._device = get_accelerator().current_device()
        self._stream: Any = None

    async def shard(self, index: int | list[Any], version: int, is_torn: bool) -> memoryview:
        """The shard's bytes, once this rank has finished the step or write that the reader has.

        `index` is a weight's, or else a provider's name, its version and a request.
        """
        name, own_version, *request = index if isinstance(index, list) else ("", 0)
        provider = providers.get(name)
        deadline = time.monotonic() + LONGEST_CHANGE
        while self._progress.version() < version or (provider is not None and provider.version < own_version):
            if time.monotonic() > deadline:
                raise ChannelError(f"rank {self._rank} has not finished the last change to its shards")
            await asyncio.sleep(0.002)
        if is_torn != self._progress.is_torn:
            raise ChannelError("the last step or load raised on only some ranks. Resume from the last checkpoint")
        shard = self._on_host(served.get(index)) if isinstance(index, int) else self._provided(provider, request)
        if shard is None:
            raise ChannelError(f"rank {self._rank} has dropped its shard")
        return shard.numpy().data

    def has_shards(self) -> bool:
        return any(self._is_shared(reference()) for reference in served.valuerefs())

    def _is_shared(self, parameter: Any) -> bool:
        """Whether it is alive, and sharded over the channel's ranks."""
        return parameter is not None and (weight_of(parameter).rank, weight_of(parameter).ranks) == self._place

    @outside_modes
    def _on_host(self, parameter: Any) -> Tensor | None:
        if not self._is_shared(parameter):
            return None
        shard = parameter.ds_tensor
        if shard.final_location == "nvme":
            # The swapper belongs to the program's thread. Its file is up to date between changes.
            path = parameter.nvme_swapper.id_to_path[parameter.ds_id]
            return torch.from_file(path, size=shard.ds_numel * shard.itemsize, dtype=torch.uint8, device="cpu")
        if shard.numel() != shard.ds_numel:
            return None
        with self._own_stream():
            # NumPy would forbid DeepSpeed to resize the memory of the shard itself.
            return shard.detach().view(torch.uint8).to("cpu", copy=True)

    @outside_modes
    def _provided(self, provider: Provider | None, request: list[Any]) -> Tensor | None:
        with self._own_stream():
            shard = None if provider is None else provider.serve(*request, on_host=True)
            return None if shard is None else shard.view(torch.uint8)

    def _own_stream(self) -> Any:
        """The program's stream may be stuck behind a collective that waits for the reader."""
        accelerator = get_accelerator()
        if accelerator.is_synchronized_device():
            return nullcontext()
        if self._stream is None:
            accelerator.set_device(self._device)
            self._stream = accelerator.Stream(priority=_STREAM_PRIORITY)
        return accelerator.stream(self._stream)
