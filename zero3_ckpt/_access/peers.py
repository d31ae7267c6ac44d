"""Finds out whether the ranks that share a weight are all about to do the same with it. See [Note: meetings]."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch.distributed as dist

from zero3_ckpt._channel.channel import Channel
from zero3_ckpt._channel.link import ChannelError
from zero3_ckpt._channel.meetings import Kind, Outcome
from zero3_ckpt._compat import process_groups, torch_internals
from zero3_ckpt._errors import RankMismatchError
from zero3_ckpt._model.scope import is_signal_handler

# These are in seconds. The others may be waiting for this rank in a way that no one can see.
_PATIENCE = 1.0  # For a read.
_LONGEST_OPTIONAL_WAIT = 300.0
_LONGEST_WAIT = 1800.0  # Or the process group's timeout, if that is longer.


def runs_the_model(channel: Channel) -> bool:
    """Whether the caller is the program's training loop, and no thread or handler beside it."""
    is_models_thread = threading.current_thread() is channel.progress.model_thread() or torch_internals.in_backward()
    return is_models_thread and not is_signal_handler()


def all_read(channel: Channel, group: dist.ProcessGroup, what: object) -> bool:
    """Whether all ranks are now reading the same, and have started the same collectives. One more is then safe."""
    if not channel.has_others:
        return True
    progress = channel.progress
    if not (runs_the_model(channel) and process_groups.is_alive(group)):
        return False
    details = (what, progress.position())
    if progress.is_changing():  # This is a hook inside the step, where no rank can read alone.
        return channel.meet(Kind.OPTIONAL, "read a weight in its step", _LONGEST_OPTIONAL_WAIT, details).has_met()
    started = sum(progress.collectives_since_change().values())
    return channel.meet(Kind.READ, "read a weight", _PATIENCE, (details, started)).has_met()


def try_to_meet(channel: Channel, topic: str, also_on_stock: bool = False) -> Outcome:
    """For something that this rank has a way to do alone. Where stock waits for all ranks, this waits as long."""
    stocks_wait = process_groups.timeout() if also_on_stock and dist.is_initialized() else 0
    return _meet(channel, Kind.OPTIONAL, topic, max(stocks_wait, _LONGEST_OPTIONAL_WAIT))


def insist(
    channel: Channel,
    topic: str,
    remedy: str,
    also_on_stock: bool = False,
    is_needless: Callable[[], bool] = lambda: False,
) -> bool:
    """Waits for all ranks. If one is not going to come, it raises, or returns False if `is_needless` says so.

    For what needs all ranks on stock too, the ranks may meet at any position, the wait ends when a collective's would,
    and a fault of the channel is no error.
    """
    timeout = process_groups.timeout() if dist.is_initialized() else 0
    if timeout and not also_on_stock:
        timeout = max(timeout, _LONGEST_WAIT)
    outcome = _meet(channel, Kind.REQUIRED, topic, timeout, at_any_position=also_on_stock)
    if outcome.has_met() or (also_on_stock and outcome.has_lost_contact):
        return True
    if is_needless():
        return False
    message = f"Rank {channel.rank} began to {topic}, but {outcome.obstacle}. {remedy}"
    with suppress(ChannelError):
        channel.survey("explain", channel.rank, message)
    raise RankMismatchError(message)


def _meet(channel: Channel, kind: Kind, topic: str, timeout: float, at_any_position: bool = False) -> Outcome:
    if channel.has_others and not channel.context.is_current():
        return Outcome("it has destroyed its process group")
    # With uneven ranks, another may still need this one for its calls.
    uneven = [state.collectives for state in channel.context.states if not state.collectives.ranks_call_alike]
    if uneven and not uneven[0].before_meeting():
        return Outcome("another rank has gone on")
    return channel.meet(kind, topic, timeout, "" if at_any_position else channel.progress.position())


@contextmanager
def changing_shards(channels: Iterable[Channel], has_begun: bool = True) -> Iterator[None]:
    """Surrounds something that all ranks do. A rank that then reads alone waits until the others have finished it."""
    with ExitStack() as stack:
        for channel in dict.fromkeys(channels):
            stack.enter_context(channel.progress.changing_shards(has_begun))
        yield
