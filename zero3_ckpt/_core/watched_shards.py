"""Tells, without reading a shard's values, that nothing can have written to it.

[Note: watched shards]
While a weight is kept between calls, its `ds_tensor` has one of the two classes below. A comparison with the kept copy
makes it an `_UntouchedShard`, and any use by the user's code makes it a `WatchedShard` again. A tensor that shares the
shard's memory could write to it unseen, so the shard is never untouched while the user's code has one.

A shard that is not untouched is only compared again. So nothing here has to tell reads from writes. A C++ extension can
write without being seen, so no shard stays untouched over a backward or a step of any engine. The optimizer's flat
buffers hold the trained shards, and are watched in the same way.

Ranks of a settled model have to meet after a write, even those whose values it has left as they were. The shard's
version tells them, so a write through `.data` is made to move it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._core.calls.tensors import find_tensors

_OWN_USERS = "_zero3_ckpt_own_users"  # The attribute of a flat buffer's storage that counts DeepSpeed's own tensors.


class WatchedShard(Tensor):
    """The shard of a kept weight. Each function sees it as a plain tensor."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shards = [tensor for tensor in find_tensors((args, kwargs), objects_deep=0) if isinstance(tensor, WatchedShard)]
        for shard in shards:
            shard.__class__ = Tensor  # type: ignore[assignment]
        try:
            if function == Tensor.data.__get__:  # type: ignore[attr-defined]
                return args[0].detach()  # This shares the version, also of a flat buffer.
            if function == Tensor.data.__set__:  # type: ignore[attr-defined]
                note_write(args[0])
            return function(*args, **(kwargs or {}))
        finally:
            for shard in shards:
                shard.__class__ = WatchedShard


class _UntouchedShard(WatchedShard):
    """It was found equal to the kept copy, and has not been used since."""


def watch(shard: Tensor) -> None:
    if type(shard) is Tensor:
        shard.__class__ = WatchedShard


def stop_watching(shard: Any) -> None:
    if isinstance(shard, WatchedShard):
        shard.__class__ = Tensor  # type: ignore[assignment]


def is_untouched(shard: Tensor) -> bool:
    return type(shard) is _UntouchedShard


def note_use(shard: Tensor) -> None:
    if is_untouched(shard):
        shard.__class__ = WatchedShard


def watch_flat_buffer(flat: Tensor) -> None:
    """Its shards have just been compared. They also count the tensors that share its memory."""
    if type(flat) in (Tensor, WatchedShard):
        flat.__class__ = _UntouchedShard


def note_write(shard: Tensor) -> None:
    """For a write that has reached the shard's memory by another way."""
    torch.autograd.graph.increment_version(shard)


def note_comparison(shard: Tensor) -> None:
    """The shard was found equal to the kept copy."""
    own_users = getattr(shard.untyped_storage(), _OWN_USERS, 1)
    if type(shard) is WatchedShard and torch_internals.tensors_in_storage_of(shard) <= own_users:
        shard.__class__ = _UntouchedShard


def count_own_users(shards: Iterable[Tensor]) -> None:
    """Call this when an optimizer has moved these shards into its flat buffers, before the user's code sees them."""
    for shard in shards:
        setattr(shard.untyped_storage(), _OWN_USERS, torch_internals.tensors_in_storage_of(shard))
