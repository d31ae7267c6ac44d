"""The private parts of torch.distributed. Only uneven ranks listen to its collectives, which takes patches."""

import linecache
import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack, suppress
from datetime import timedelta
from types import FrameType
from typing import Any

import torch.distributed as dist

from zero3_ckpt._patches import Shared, patch

# Every collective of torch.distributed ends in one of these, however it was imported. Releases differ in their names.
_METHODS = (
    "_allgather_base", "_reduce_scatter_base", "all_gather_single", "all_gather_single_coalesced", "all_to_all_single",
    "allgather", "allgather_coalesced", "allgather_into_tensor_coalesced", "allreduce", "allreduce_coalesced",
    "alltoall", "alltoall_base", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "reduce_scatter",
    "reduce_scatter_single", "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced", "scatter",
)  # fmt: skip

_WAITING_MODULES = ("torch.distributed.distributed_c10d", "torch.distributed.utils", "torch.nn.parallel.distributed")

Listener = Callable[[int, list[int], str], None]  # It gets the group's number, its ranks, and the collective's name.
_listeners: list[Listener] = []


def listen(undo: ExitStack, listener: Listener) -> None:
    """Calls `listener` before each collective, until `undo` is closed."""
    _listeners.append(listener)
    undo.callback(_listeners.remove, listener)
    _WRAPPED.share(undo)


def _before(collective: Any, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    if ranks := _members(group):
        for listener in list(_listeners):
            listener(zlib.crc32(group.group_name.encode()), list(ranks), collective.__name__)
    return collective(*args, **kwargs)


def _members(group: Any) -> set[int]:
    """The job's ranks in a group. This is empty for a hand-built one, such as a group with an inference server.

    Such a group may be in torch's tables under numbers of its own, but it has met at another store.
    """
    world = dist.distributed_c10d._world
    default = world.default_pg
    if group is not default and _address_of_store(group) != _address_of_store(default):
        return set()
    return set(world.pg_group_ranks.get(group, ()))


def _address_of_store(group: Any) -> Hashable:
    _, store = dist.distributed_c10d._world.pg_map.get(group, (None, None))
    store = _without_prefixes(store)
    return (store.host, store.port) if isinstance(store, dist.TCPStore) else getattr(store, "path", None)


def _without_prefixes(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _wrap(undo: ExitStack) -> None:
    for name in _METHODS:
        if hasattr(dist.ProcessGroup, name):
            patch(undo, dist.ProcessGroup, f"ProcessGroup.{name}", _before)


_WRAPPED = Shared(_wrap)


def collectives_started(ranks: tuple[int, ...]) -> Counter[str]:
    """By the name of each group that includes these ranks. gloo counts sends too, and some backends nothing."""
    known = list(dist.distributed_c10d._world.pg_group_ranks)
    groups = [group for group in known if isinstance(group, dist.ProcessGroup) and _members(group).issuperset(ranks)]
    return Counter({group.group_name: _sequence_number(group) for group in groups})


def _sequence_number(group: Any) -> int:
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:
        return 0


def is_alive(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_group_ranks


def running_collective(innermost: FrameType | None, ranks: tuple[int, ...]) -> Hashable:
    """Identifies the collective that a thread is inside of, if it has all these ranks. Otherwise this is None."""
    calls = [] if innermost is None else _calls_of_c10d(innermost)
    # A function for objects may be unpickling, after its collectives have ended.
    if not calls or any(word in calls[0].f_code.co_name for word in ("send", "recv", "object")):
        return None
    if "group" not in (arguments := calls[0].f_locals):
        return None
    group: Any = arguments["group"] or dist.group.WORLD
    return (id(calls[0]), _sequence_number(group)) if _members(group).issuperset(ranks) else None


def running_destruction(innermost: FrameType | None) -> Hashable:
    """Identifies the `destroy_process_group` that a thread is inside of. Otherwise this is None."""
    calls = [] if innermost is None else _calls_of_c10d(innermost)
    return next((id(call) for call in calls if call.f_code.co_name == "destroy_process_group"), None)


def is_waiting(frame: FrameType | None) -> bool:
    """Whether a thread's innermost frame is inside torch.distributed or DDP, or calls the `wait` of a handle."""
    if frame is None:
        return False
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return frame.f_globals.get("__name__") in _WAITING_MODULES or ".wait(" in line


def possible_wait(frame: FrameType | None) -> Hashable:
    """Identifies where a thread is, if it could be waiting there for a collective that it started earlier."""
    if frame is None or not dist.is_initialized():
        return None
    # With a device's backend, any read of a result may hold a thread up.
    return (id(frame), frame.f_lasti) if dist.get_backend() != "gloo" or is_waiting(frame) else None


def _calls_of_c10d(innermost: FrameType) -> list[FrameType]:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    return [frame for frame in frames if frame.f_code.co_filename == dist.distributed_c10d.__file__]


def before_destruction(undo: ExitStack, listener: Callable[[], None]) -> None:
    """Calls `listener` when `destroy_process_group` is about to end all groups, however that was imported."""

    def tell_listener() -> None:
        calls = [call for call in _calls_of_c10d(sys._getframe()) if call.f_code.co_name == "destroy_process_group"]
        if calls and calls[0].f_locals["group"] in (None, dist.group.WORLD):
            listener()

    def shut_down(original: Callable[..., None], group: dist.ProcessGroup) -> None:
        tell_listener()
        original()

    def shut_down_backend(original: Callable[..., None], group: dist.ProcessGroup) -> None:
        tell_listener()
        original(group)

    if hasattr(dist.ProcessGroup, "shutdown"):  # From torch 2.7.
        patch(undo, dist.ProcessGroup, "ProcessGroup.shutdown", shut_down)
    else:
        patch(undo, dist.distributed_c10d, "distributed_c10d._shutdown_backend", shut_down_backend)


def store_client(prefix: str) -> dist.Store:
    """A part of the rendezvous store. Unlike torch's own object, this does not keep a TCP store's server alive."""
    store = _without_prefixes(dist.distributed_c10d._get_default_store())
    if isinstance(store, dist.TCPStore):
        store = dist.TCPStore(store.host, store.port)
    return dist.PrefixStore(prefix, store)


def timeout(group: Any = None) -> float:
    """The seconds for which a collective may wait. Those of the default group are what the program has chosen."""
    # Only gloo and NCCL are known to have options.
    options = [getattr(backend, "options", None) for backend in _backends(group or dist.group.WORLD)]
    timeouts = [getattr(one, "_timeout", dist.default_pg_timeout) for one in options]
    return max(timeouts, default=dist.default_pg_timeout).total_seconds()


def extend_timeout(group: Any) -> None:
    """Lets a group wait as long as the default one. A new group gets torch's default, which is 10 minutes on NCCL.

    On stock, a rank waits for a slower one in an all-gather of the default group. The patch may wait in another.
    """
    if timeout(group) < timeout():
        for backend in _backends(group):
            set_timeout = getattr(backend, "set_timeout", None) or getattr(backend, "_set_default_timeout", None)
            if set_timeout is not None:
                with suppress(RuntimeError):  # Other backends than gloo and NCCL may refuse.
                    set_timeout(timedelta(seconds=timeout()))


def _backends(group: Any) -> list[Any]:
    backends = [group._get_backend(device) for device in group._device_types]
    return [getattr(backend, "wrapped_pg", backend) for backend in backends]  # TORCH_DISTRIBUTED_DEBUG wraps them.
