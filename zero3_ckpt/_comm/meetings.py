"""Makes each of the program's own collectives a meeting point. See [Note: uneven ranks]."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from zero3_ckpt._wrapping import Shared, wrap_in_class

# Every collective of torch.distributed ends in one of these, however it was imported. Releases differ in their names.
_METHODS = (
    "_allgather_base", "_reduce_scatter_base", "all_gather_single", "all_gather_single_coalesced", "all_to_all_single",
    "allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "allreduce", "allreduce_coalesced",
    "alltoall", "alltoall_base", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "reduce_scatter",
    "reduce_scatter_single", "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced", "scatter",
)  # fmt: skip

Meet = Callable[[int, list[int], str], None]  # It gets the group's number, its ranks, and the collective's name.
_listeners: list[Meet] = []


def listen(undo: ExitStack, meet: Meet) -> None:
    """Calls `meet` before each collective, until `undo` is closed."""
    _listeners.append(meet)
    undo.callback(_listeners.remove, meet)
    _WRAPPED.share(undo)


def _before(collective: Any, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        ranks = []  # torch does not know a group that was built by hand.
    for meet in list(_listeners) if ranks else ():
        meet(zlib.crc32(group.group_name.encode()), ranks, collective.__name__)
    return collective(*args, **kwargs)


def _wrap(undo: ExitStack) -> None:
    for name in _METHODS:
        if hasattr(dist.ProcessGroup, name):
            wrap_in_class(undo, dist.ProcessGroup, name, _before)


_WRAPPED = Shared(_wrap)
