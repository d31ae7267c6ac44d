"""Tells listeners of each collective that goes through torch.distributed, before it is issued."""

import sys
import traceback
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from zero3_ckpt._patching.patches import Shared, patch

# Every collective of torch.distributed ends in one of these, however it was imported. Releases differ in their names.
_METHODS = (
    "_allgather_base", "_reduce_scatter_base", "all_gather_single", "all_gather_single_coalesced", "all_to_all_single",
    "allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "allreduce", "allreduce_coalesced",
    "alltoall", "alltoall_base", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "reduce_scatter",
    "reduce_scatter_single", "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced", "scatter",
)  # fmt: skip

Listener = Callable[[int, list[int], str], None]  # It gets the group's number, its ranks, and the collective's name.
_listeners: list[Listener] = []


def listen(undo: ExitStack, listener: Listener) -> None:
    """Calls `listener` before each collective, until `undo` is closed."""
    _listeners.append(listener)
    undo.callback(_listeners.remove, listener)
    _WRAPPED.share(undo)


def _before(collective: Any, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return collective(*args, **kwargs)  # torch does not know a group that was built by hand.
    for listener in list(_listeners):
        listener(zlib.crc32(group.group_name.encode()), ranks, collective.__name__)
    return collective(*args, **kwargs)


def _wrap(undo: ExitStack) -> None:
    for name in _METHODS:
        if hasattr(dist.ProcessGroup, name):
            patch(undo, dist.ProcessGroup, f"ProcessGroup.{name}", _before)


_WRAPPED = Shared(_wrap)


def groups_that_include(ranks: tuple[int, ...]) -> list[dist.ProcessGroup]:
    """Only groups whose backends count their collectives are listed."""
    known = dist.distributed_c10d._world.pg_group_ranks
    return [
        group
        for group, members in list(known.items())
        if isinstance(group, dist.ProcessGroup) and members.keys() >= set(ranks) and _counts_collectives(group)
    ]


def collectives_started(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def _counts_collectives(group: dist.ProcessGroup) -> bool:
    try:
        collectives_started(group)
    except RuntimeError:
        return False
    return True


def shared_store(prefix: str) -> dist.Store:
    """A part of the rendezvous store."""
    return dist.PrefixStore(prefix, _innermost_store())


def store_with_own_connection(prefix: str) -> dist.Store:
    """The same keys as `shared_store`. A TCP store's client serves one thread at a time, even while that waits."""
    store = _innermost_store()
    if isinstance(store, dist.TCPStore):
        store = dist.TCPStore(store.host, store.port)
    return dist.PrefixStore(prefix, store)


def _innermost_store() -> dist.Store:
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def is_in_a_collective(thread: int, size: int) -> bool:
    """Whether that thread is inside a function of torch.distributed for at least `size` ranks."""
    innermost = sys._current_frames().get(thread)
    stack = [] if innermost is None else [frame for frame, _ in traceback.walk_stack(innermost)]
    calls = [frame for frame in stack if frame.f_code.co_filename == dist.distributed_c10d.__file__]
    if not calls or any("send" in call.f_code.co_name or "recv" in call.f_code.co_name for call in calls):
        return False
    group = calls[-1].f_locals.get("group")
    return not isinstance(group, dist.ProcessGroup) or group.size() >= size


def timeout() -> float:
    """The seconds for which the program lets a collective of all ranks wait."""
    group = dist.distributed_c10d._get_default_group()
    # Only gloo and NCCL are known to have options.
    options = [getattr(group._get_backend(device), "options", None) for device in group._device_types]
    timeouts = [getattr(one, "_timeout", dist.default_pg_timeout) for one in options]
    return max(timeouts, default=dist.default_pg_timeout).total_seconds()
