"""Finds what has been written to trained shards since the last step, and gives it to their master copies.

A step overwrites each shard from its master, so a write to `ds_tensor` would otherwise be lost. A shard's version shows
the writes of torch's operators. For all others, each buffer on the device that holds shards gets a checksum after the
step, and another before the next. The host's buffers get none, since the GPU would idle while the host sums them.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor

from zero3_ckpt._compat.torch_internals import outside_modes, shares_memory
from zero3_ckpt._core import bits, masters, readback
from zero3_ckpt._core.param import ShardedParam

# Another engine's step changes a shard without moving its version, but it does move `times_stepped`.
_VERSIONS = attrgetter("parameter.ds_tensor._version", "times_stepped")


class ShardWrites:
    """Keeps one optimizer's masters in line with its shards. It starts no collective."""

    def __init__(self, optimizer: Any, trained: Collection[ShardedParam]) -> None:
        self._optimizer = optimizer
        self._trained = [weight for weight in trained if weight.own_size]
        self._on_device = [w for w in self._trained if w.has_shard_on_device() and not w.parameter.nvme_swapper]
        self._versions: list[tuple[int, int]] = []
        self._checksums: list[Tensor] = []
        self.masters_copied_to_shards()

    @outside_modes
    def masters_copied_to_shards(self) -> None:
        """Call this after a step or a load."""
        masters.forget_edits(self._optimizer)
        self._versions = list(map(_VERSIONS, self._trained))
        self._checksums = list(map(bits.checksum, self._buffers()))

    @outside_modes
    def update_masters(self) -> None:
        """Call this before the masters are stepped. The host waits for the device."""
        for weight in self._written():
            self._follow_shard(weight)

    @contextmanager
    def masters_updated(self) -> Iterator[None]:
        """Surrounds a save. A loop may have put an average into the shards, and restore them from the masters."""
        with ExitStack() as undo:
            self._update_masters_until(undo)
            yield

    @outside_modes
    def _update_masters_until(self, undo: ExitStack) -> None:
        for weight in self._written():
            if (old := self._follow_shard(weight)) is not None:
                undo.callback(masters.replace, self._optimizer, weight.parameter, readback.to_host(old))

    def _follow_shard(self, weight: ShardedParam) -> Tensor | None:
        with weight.shard_in_memory():
            return masters.follow_shard(self._optimizer, weight.parameter, weight.own_shard())

    def _written(self) -> list[ShardedParam]:
        versions = list(map(_VERSIONS, self._trained))
        counted = set()
        if versions != self._versions:
            for weight, old, new in zip(self._trained, self._versions, versions, strict=True):
                _, old_times_stepped = old
                # A shard on NVMe is written only from a gathered copy, and such a write reaches the master too.
                if weight.times_stepped != old_times_stepped or (new != old and not weight.is_on_nvme()):
                    counted.add(weight)
        written = counted | self._written_uncounted(counted)
        return [weight for weight in self._trained if weight in written] if written else []

    def _written_uncounted(self, counted: set[ShardedParam]) -> set[ShardedParam]:
        """The weights whose shards have changed with no new version. Their neighbours in a row may be among them."""
        buffers = self._buffers()
        checksums = list(map(bits.checksum, buffers))
        if list(map(len, checksums)) != list(map(len, self._checksums)):
            return set()  # A shard has moved, as after a cast.
        written: set[ShardedParam] = set()
        for buffer, old, new in zip(buffers, self._checksums, checksums, strict=True):
            if readback.equal(old, new):
                continue
            rows_of = {w: _rows_of(w) for w in self._on_device if shares_memory(w.parameter.ds_tensor, buffer)}
            changed = bits.changed_rows(old, new, buffer.nbytes)
            for weight in counted.intersection(rows_of):
                changed.difference_update(rows_of[weight])
            written.update(weight for weight, rows in rows_of.items() if not changed.isdisjoint(rows))
        return written

    def _buffers(self) -> list[Tensor]:
        """All of each storage that holds a shard on the device."""
        if getattr(self._optimizer, "offloaded_states", None):
            return []  # They may be on their way to the host.
        shards = list(map(attrgetter("parameter.ds_tensor"), self._on_device))
        by_storage = dict(zip(map(Tensor.untyped_storage, shards), shards, strict=True))
        return [shard.as_strided([storage.nbytes() // shard.itemsize], [1], 0) for storage, shard in by_storage.items()]


def _rows_of(weight: ShardedParam) -> range:
    """The rows of its buffer's checksum in which its shard lies."""
    shard = weight.own_shard()
    start = int(shard.storage_offset()) * shard.itemsize
    return range(start // bits.ROW_BYTES, (start + shard.nbytes - 1) // bits.ROW_BYTES + 1)
