"""Finds what has been written to trained shards since the last step, and gives it to their master copies.

A step overwrites each shard from its master, so a write to `ds_tensor` would otherwise be lost. No version counter
sees every such write. So each buffer that holds shards gets a checksum after the step, and another before the masters
are next used. That takes a few kernels for each buffer, however many shards it has.
"""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

from torch import Tensor

from zero3_ckpt._compat.torch_internals import outside_modes, shares_memory
from zero3_ckpt._core import bits, masters, readback
from zero3_ckpt._core.param import ShardedParam


class ShardWrites:
    """Keeps one optimizer's masters in line with its shards. It starts no collective."""

    def __init__(self, optimizer: Any, trained: Collection[ShardedParam]) -> None:
        self._optimizer = optimizer
        self._trained = list(trained)
        self._in_memory = [weight for weight in trained if weight.own_size and not weight.is_on_nvme()]
        self._checksums: list[Tensor] = []
        self._steps = 0
        self.masters_copied_to_shards()

    def masters_copied_to_shards(self) -> None:
        """Call this after a step or a load."""
        masters.forget_edits(self._optimizer)
        self._checksums = self._take_checksums()
        self._steps = self._count_steps()

    @outside_modes
    def update_masters(self, is_for_a_step: bool) -> None:
        """Call this before the masters are stepped or saved. The host waits for the device."""
        if self._count_steps() != self._steps:  # Another engine has stepped some, which may be on NVMe.
            self._steps = self._count_steps()
            self._follow(self._trained)
            return
        written = self._written_in_memory()
        edited = masters.edited_ids(self._optimizer)  # A write that takes an edit back leaves the checksum as it was.
        if written or edited:
            suspects = [weight for weight in self._in_memory if weight in written or weight.index in edited]
            self._follow([weight for weight in suspects if is_for_a_step or not self._is_swapped_aside(weight)])

    def _follow(self, weights: list[ShardedParam]) -> None:
        for weight in weights:
            weight.swap_in()
            masters.follow_shard(self._optimizer, weight.parameter, weight.own_shard())

    def _is_swapped_aside(self, weight: ShardedParam) -> bool:
        """A loop may give `ds_tensor` other memory for a while. In float32 the master is what it means to put back."""
        place = masters.place_in_flat_buffer(self._optimizer, weight.parameter)
        if place is None or shares_memory(place, weight.parameter.ds_tensor):
            return False
        return any(shares_memory(place, master) for master in self._optimizer.fp32_partitioned_groups_flat)

    def _written_in_memory(self) -> set[ShardedParam]:
        """It may include the neighbours of those that have changed."""
        if getattr(self._optimizer, "offloaded_states", None):
            return set()  # The buffers may still be on their way to the host. They come back before a step.
        now = self._take_checksums()
        if list(map(len, self._checksums)) != list(map(len, now)):
            return set(self._in_memory)  # A shard has moved, as after a cast.
        written = set()
        for buffer, old, new in zip(self._buffers(), self._checksums, now, strict=True):
            old = readback.to_device(old, new.device)
            if not readback.equal(old, new):
                written.update(self._written_in(buffer, bits.changed_rows(old, new, buffer.nbytes)))
        return written

    def _written_in(self, buffer: Tensor, changed_rows: list[bool]) -> list[ShardedParam]:
        written = []
        for weight in self._in_memory:
            shard = weight.own_shard()
            start = shard.storage_offset() * shard.itemsize
            first_row, last_row = start // bits.ROW_BYTES, (start + shard.nbytes - 1) // bits.ROW_BYTES
            if shares_memory(shard, buffer) and any(changed_rows[first_row : last_row + 1]):
                written.append(weight)
        return written

    @outside_modes
    def _take_checksums(self) -> list[Tensor]:
        return [bits.checksum(buffer) for buffer in self._buffers()]

    def _buffers(self) -> list[Tensor]:
        """All of each storage that holds a shard."""
        shards = list(map(attrgetter("parameter.ds_tensor"), self._in_memory))
        by_storage = dict(zip(map(Tensor.untyped_storage, shards), shards, strict=True))
        return [shard.as_strided([storage.nbytes() // shard.itemsize], [1], 0) for storage, shard in by_storage.items()]

    def _count_steps(self) -> int:
        return sum(map(attrgetter("times_stepped"), self._trained))
