"""The ranks that share a weight, as one of them sees the others outside the engine's calls."""

import multiprocessing.util
import os
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch import Tensor

from zero3_ckpt._access.meetings import LONGEST_WAIT, Meetings
from zero3_ckpt._access.progress import Progress
from zero3_ckpt._access.server import ShardServer
from zero3_ckpt._compat import process_groups, torch_internals
from zero3_ckpt._core.context import CommContext
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._errors import RankMismatchError, Zero3CkptError

_PATIENCE = 1.0  # The seconds for which a read waits for the other ranks to want the same weight.
WRITE_REMEDY = "Make the same change on every rank, or use `deepspeed.zero.GatheredParameters(..., modifier_rank=0)`."
_by_ranks: dict[tuple[Any, tuple[int, ...]], "Peers"] = {}


def peers_of(group: dist.ProcessGroup) -> "Peers":
    key = (dist.group.WORLD, tuple(dist.get_process_group_ranks(group)))
    if key not in _by_ranks:
        _by_ranks[key] = Peers(group)
    return _by_ranks[key]


def explain(error: BaseException) -> None:
    """Raises a clearer error if this rank's collective broke because another rank gave up on a write."""
    for peers in _by_ranks.values():
        if not isinstance(error, Zero3CkptError) and (cause := peers.missed_write()) is not None:
            raise RankMismatchError(cause) from error


class Peers:
    """Owns the meetings and the shard server of one set of ranks. `WeightAccess` calls it to read and to write.

    It lives as long as the process, because a rank may read after the others have destroyed their process group.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        ranks = tuple(dist.get_process_group_ranks(group))
        self._size = len(ranks)
        self._process = os.getpid()
        self._thread = threading.get_ident()
        self._expects_company = True
        self.may_be_alone = False  # Its code has used a weight outside every call, as saving does.
        # The fake backend, which simulations use, has no other ranks to ask.
        self._has_others = self._size > 1 and dist.get_backend(group) != "fake"
        self.parameters: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.progress = Progress(ranks if self._has_others else (), CommContext.of(group).log)
        if not self._has_others:
            return
        # The store may outlive a job that is restarted, so each generation of ranks has keys of its own.
        name = f"zero3_ckpt/weights/{hash(ranks)}"
        generation = (process_groups.shared_store(name).add("joined", 1) - 1) // self._size
        prefix = f"{name}/{generation}"
        rank = dist.get_rank(group)
        self._meetings = Meetings(process_groups.shared_store(prefix), rank, self._size, self.progress)
        store = process_groups.store_with_own_connection(prefix)
        self._server = ShardServer(store, rank, self._size, self.progress, self.parameters)
        # Unlike atexit, this also runs in a rank that multiprocessing has forked, and not in that rank's children.
        multiprocessing.util.Finalize(None, self._serve_until_all_finish, exitpriority=0)

    def all_want(self, weight: ShardedParam) -> bool:
        """Whether all ranks are now reading this weight. See [Note: meetings]."""
        if not self._has_others:
            return True
        if os.getpid() != self._process:
            raise Zero3CkptError(
                f"A forked process, such as a data loader's worker, read {weight.name}, but only a rank can reach the "
                "other shards. Give that process a copy, made with `copy.deepcopy` or `clone()`."
            )
        is_models_thread = threading.get_ident() == self._thread or torch_internals.in_backward()
        if not (is_models_thread and dist.is_initialized()):
            return False
        server = self._server
        # A rank that saves or logs alone waits once, and again only after all others have been seen reading.
        self._expects_company |= len(server.lone_readers) == self._size - 1
        if not self._expects_company or server.was_read_by_another(weight.index):
            return False

        def gives_up(waited: float) -> bool:
            return waited > _PATIENCE or server.was_read_by_another(weight.index)

        server.lone_readers.clear()
        try:
            self._expects_company = self._meetings.try_to_meet(f"read {weight.index}", gives_up)
        except dist.DistError as error:
            raise _unanswered(weight, error) from error
        return self._expects_company

    def all_come_to(self, topic: str, longest_wait: float = LONGEST_WAIT) -> bool:
        """Waits for all ranks, and returns False if one of them is not going to come."""
        if not self._has_others:
            return True
        if os.getpid() != self._process or not dist.is_initialized():
            return False
        return self._meetings.insist(topic, longest_wait)

    def all_come_to_save(self, what: str) -> bool:
        """Waits for all ranks, and returns False if one of them is certain not to come."""
        if not self._has_others:
            return True
        longest_wait = process_groups.timeout()
        return os.getpid() == self._process and self._meetings.all_come_to_save(what, longest_wait)

    def all_make_a_call(self) -> bool:
        """Waits until the others begin a call, or something else. See `lone_calls.py`."""
        self.may_be_alone = self._has_others and not (dist.is_initialized() and self._meetings.all_make_a_call())
        return not self.may_be_alone

    def fetch_alone(self, weight: ShardedParam) -> Tensor:
        """Returns the bytes of all shards, on the host. See [Note: reading alone]."""
        try:
            with self.progress.no_change:
                return self._server.fetch(weight.index)
        except (RuntimeError, TimeoutError) as error:
            raise _unanswered(weight, error) from error

    def missed_write(self) -> str | None:
        notice = self._server.missed_write if self._has_others else None
        if notice is None or notice.position[0] != self.progress.position()[0]:
            return None
        return f"Rank {notice.rank} began to {notice.topic} alone, so no weight has changed. {WRITE_REMEDY}"

    def _serve_until_all_finish(self) -> None:
        """A rank that has failed leaves at once, so that its launcher stops the job."""
        has_failed = hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception)
        with suppress(RuntimeError):  # The store may have gone.
            try:
                if not has_failed and self._server.is_serving():
                    self._meetings.wait_until_all_finish()
            finally:
                self._server.stop()
            self._meetings.say_goodbye()


def _unanswered(weight: ShardedParam, error: Exception) -> Zero3CkptError:
    return Zero3CkptError(
        f"This rank read {weight.name} alone, and could not get the other ranks' shards ({error}). Keep all ranks "
        "alive until it is done, for example with a barrier. On several nodes, set GLOO_SOCKET_IFNAME to the network "
        "interface that leads to the others."
    )
