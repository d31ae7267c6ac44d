"""Owns tensors that are sharded as their weights are: gradients, and an optimizer's states.

[Note: sharded tensors]
The user's code gets a lazy view of each. An elementwise operator on it only extends an expression, so the shards stay
as they are while one rank may be reading them alone. A norm or a sum evaluates the expression on each rank's shard, and
the ranks exchange one number. Anything else gathers the tensor, and evaluates the expression on that.

What the user's code has changed is stored before the next backward, step or save, once all ranks have met. Expressions
that are still alive then get a copy of the old shard.
"""

import itertools
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zero3_ckpt._access import peers
from zero3_ckpt._access.expressions import Stored, own_part
from zero3_ckpt._access.sharded_views import ShardedSource, ShardedView
from zero3_ckpt._channel import shards
from zero3_ckpt._channel.channel import Channel, open_channel
from zero3_ckpt._channel.link import ChannelError
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import bits, readback
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import Zero3CkptError

_serials: weakref.WeakKeyDictionary[Channel, Iterator[int]] = weakref.WeakKeyDictionary()


class ShardedTensors:
    """One kind of them, for one engine. A subclass says where the shards are. Each key is the same on all ranks."""

    noun: str
    moves_lazily = False  # Whether `to(device)` is left for later too.

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.version = 0  # It counts the changes to the shards, each of which needs all ranks.
        self._group = group
        self._all_ranks_read = False
        self._channel = open_channel(group)
        serial = next(_serials.setdefault(self._channel, itertools.count()))
        self._name = f"{self.noun} {serial} on {len(self._channel.ranks)} ranks"
        self._views: dict[str, ShardedView] = {}
        self._stored: weakref.WeakValueDictionary[str, Stored] = weakref.WeakValueDictionary()
        self._old_shards: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        shards.providers[self._name] = self

    def shard(self, key: str, on_host: bool = False) -> Tensor:
        """This rank's elements, without padding. With `on_host` it launches no kernel. See [Note: reading alone]."""
        raise NotImplementedError

    def write(self, values: Iterable[tuple[str, Tensor]]) -> None:
        raise NotImplementedError

    def norm(self, key: str, order: float) -> Tensor | None:
        """A subclass may know a quicker way to a stored tensor's norm."""
        return None

    def view(self, key: str, weight: ShardedParam, dtype: torch.dtype, device: torch.device) -> ShardedView:
        if key not in self._views:
            self._views[key] = ShardedSource(self._values(key, weight), dtype, device, (self, key)).new_view()
        return self._views[key]

    # Reading

    @contextmanager
    def read_by_all_ranks(self) -> Iterator[None]:
        """Surrounds a read that all ranks are meant to make. Without a connection, no rank can ask whether they do."""
        self._all_ranks_read = True
        try:
            yield
        finally:
            self._all_ranks_read = False

    @outside_modes
    def rows(self, group: dist.ProcessGroup, *request: Any) -> Tensor:
        """What `serve` returns on each rank of the group, a row for each. It works on one rank alone too."""
        own = self.serve(*request)
        assert own is not None
        channel = open_channel(group) if dist.is_initialized() else self._channel
        if group.size() == 1:
            return own[None]
        is_trusted = self._all_ranks_read and not channel.is_connected()
        if is_trusted or peers.all_read(channel, group, (self._name, *request)):
            return bits.all_gather(own, group)
        try:
            fetched = channel.fetch([self._name, self.version, *request])
        except ChannelError as error:
            raise Zero3CkptError(
                f"This rank read {self.noun} alone, and could not get the other ranks' shards: {error}. To keep such "
                "a tensor for later, `clone()` it."
            ) from error
        return torch.frombuffer(fetched, dtype=own.dtype).view(group.size(), -1)

    def serve(self, what: str, *arguments: Any, on_host: bool = False) -> Tensor | None:
        """A new vector that has one length on all ranks, or None if this rank has dropped it."""
        key, length = arguments
        shard = self._old_shards.get(key) if what == "old shard" else self.shard(key, on_host)
        if shard is None:
            return None
        return torch.nn.functional.pad(shard.cpu() if on_host else shard, (0, length - len(shard)))

    def all_read(self, weight: ShardedParam, what: object) -> bool:
        return dist.is_initialized() and peers.all_read(open_channel(weight.group), weight.group, (self._name, what))

    # Writing

    def changes(self) -> dict[str, Any]:
        """The expression of each view that the user's code has changed."""
        values = {key: view.source.values for key, view in self._views.items()}
        return {key: new for key, new in values.items() if new is not self._stored.get(key)}

    def store_changes(self) -> None:
        if changed := self.changes():
            self.store(changed)

    @outside_modes
    def store(self, new_values: dict[str, Any]) -> None:
        """Takes expressions or whole tensors, and empties its argument. Every rank has to call this."""
        new_shards = {key: self._evaluated(key, new_values.pop(key)) for key in list(new_values)}
        self.outdate(list(new_shards))  # This may read the other ranks' shards, so none writes before they have met.
        if self._meet(new_shards):
            self.write(new_shards.items())
            self.changed()

    def _meet(self, new_shards: dict[str, Tensor]) -> bool:
        """A rank may be alone with a change that alters no value, as when it logs a norm by clipping to infinity."""

        def alters_nothing() -> bool:
            return all(torch.equal(new.to(self.shard(key)), self.shard(key)) for key, new in new_shards.items())

        checksum = zlib.crc32(repr(sorted(new_shards)).encode())
        topic = f"store changes to {len(new_shards)} {self.noun} (checksum {checksum:x})"
        remedy = f"No weight has changed. Change or clip the same {self.noun} on every rank."
        return peers.insist(self._channel, topic, remedy, is_needless=alters_nothing)

    def weight_of(self, key: str) -> ShardedParam:
        return self._views[key].source.sharded

    def _evaluated(self, key: str, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            return own_part(self.weight_of(key), values)
        return values.shard().clone() if isinstance(values, Stored) else values.shard()

    def changed(self) -> None:
        Streams().synchronize()  # Another rank's read is served from another stream.
        self.version += 1

    @outside_modes
    def outdate(self, keys: Iterable[str] | None = None) -> None:
        """Call this before shards change. Their views follow the change, and other expressions keep the old values."""
        keys = list({*self._stored, *self._views} if keys is None else keys)
        old = [weakref.ref(self._stored.pop(key)) for key in keys if key in self._stored]
        for key in keys:
            if key in self._views:
                source = self._views[key].source
                source.values = self._values(key, source.sharded)
        self._keep_old_values([stored for reference in old if (stored := reference()) is not None])

    def let_go(self, key: str) -> None:
        """Whoever has a view of this tensor keeps its present values."""
        if key in self._views:
            self._views.pop(key).source.owner = None

    def _keep_old_values(self, alive: list[Stored]) -> None:
        by_group = defaultdict(list)
        for stored in sorted(alive, key=lambda stored: stored.key):
            by_group[stored.weight.group].append(stored)
        for alike in by_group.values():
            keys = zlib.crc32(repr([stored.key for stored in alike]).encode())
            is_kept_by_all = self.all_read(alike[0].weight, ("keep", keys))
            for stored in alike:
                if is_kept_by_all:
                    name = f"{stored.key} at {self.version}"
                    stored.keep_shard(name, self._old_shards.setdefault(name, self.shard(stored.key).clone()))
                else:
                    stored.keep_whole(readback.to_host(stored.whole(), copy=True))

    def _values(self, key: str, weight: ShardedParam) -> Stored:
        return self._stored.setdefault(key, Stored(self, key, weight))
