"""Sends this rank's shards to a rank that reads a weight alone.

[Note: reading alone]
The reader appends a request to a list in the rendezvous store. Every rank has a thread that follows that list, so all
threads see the same requests in the same order, whatever their programs are doing. They send the shards over a gloo
group of their own, which is made at the first request. So a lone read uses none of the program's groups, streams or
pinned memory, and puts no more than one shard on another rank's host.
"""

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._access import meetings
from zero3_ckpt._access.progress import Position, Progress
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._uneven.host_group import connect_gloo

TIMEOUT = 120.0  # In seconds.
_LONGEST_STOP = 10.0  # Over a broken link, the thread's poll of the store does not return.
_REQUESTS = "requests"
# torch has a pool of 32 streams for each priority, and hands each stream out again and again. NCCL draws from the pools
# of 0 and -3, and programs from those of 0 and -1. So nothing that waits for a collective shares a stream of this one.
_STREAM_PRIORITY = -2


class ShardServer:
    """Owns this rank's serving thread and its connections. `Peers` starts it, and reads through it."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, progress: Progress, parameters: Mapping[int, Any]
    ) -> None:
        """`store` must have a connection of its own, because the program may be blocked on the shared one."""
        self._store = store
        self._rank = rank
        self._size = size
        self._progress = progress
        self._parameters = parameters
        self._group: Any = None
        self._stream: Any = None
        self._served = 0
        self._own_request: Future[Tensor] = Future()
        self._failure: Exception | None = None
        self._wake = threading.Event()
        self._is_stopping = False
        # These are counted by the reader's position, then by parameter, and then by reader.
        self._lone_reads: dict[Position, dict[int, Counter[int]]] = {}
        self.lone_readers: set[int] = set()  # The other ranks that have read alone. `Peers` clears it.
        self.missed_write: meetings.Notice | None = None  # Another rank waited in it, and this one went past.
        store.add(_REQUESTS, 0)
        meetings.prepare(store)
        self._thread = threading.Thread(target=self._run, name="zero3_ckpt shard server", daemon=True)
        self._thread.start()

    def is_serving(self) -> bool:
        """This is False once the store or another rank has gone."""
        return self._failure is None

    def stop(self) -> None:
        """A thread that is inside torch when the interpreter ends would abort the process."""
        self._is_stopping = True
        self._wake.set()
        self._thread.join(_LONGEST_STOP)

    def fetch(self, index: int) -> Tensor:
        """Returns the bytes of all shards of a parameter, on the host. Only one thread may call this at a time."""
        result: Future[Tensor] = Future()
        self._own_request = result
        try:
            if self._failure is not None:
                raise self._failure
            request = [self._rank, index, self._progress.version, self._progress.position()]
            key = f"{_REQUESTS}/{self._store.add(_REQUESTS, 1)}"
            self._store.set(key, json.dumps(request))
            self._wake.set()
            rows = result.result(3 * TIMEOUT)
            self._store.delete_key(key)
            return rows
        finally:
            self._own_request = Future()

    def was_read_by_another(self, index: int) -> bool:
        """Whether another rank is ahead of this one, and has already read this parameter here without it."""
        reads_here = self._lone_reads.get(self._progress.position(), {})
        counts = reads_here.get(index, Counter()).copy()
        return max(counts.values(), default=0) > counts[self._rank]

    def _run(self) -> None:
        # All ranks together poll the store at most 2,000 times a second while nothing happens.
        longest_pause = max(0.05, self._size / 2000)
        pauses = meetings.pauses(longest_pause)
        try:
            while not self._is_stopping:
                if self._poll():
                    pauses = meetings.pauses(longest_pause)
                elif self._wake.wait(next(pauses)):
                    self._wake.clear()
        except Exception as error:  # The store or another rank has gone. That matters only if this rank reads.
            self._failure = error
            self._group = None  # This closes its connections, so the other ranks learn of it at once.
            self._own_request.set_exception(error)

    def _poll(self) -> bool:
        """Returns whether there was a request."""
        requests, posted = self._store.multi_get([_REQUESTS, meetings.NOTICE])
        notice = meetings.Notice.decode(posted)
        if notice is not None and notice.rank != self._rank:
            self._answer(notice)
        key = f"{_REQUESTS}/{self._served + 1}"
        # A reader counts its request before it writes it. Waiting for that would block this rank's own write.
        if int(requests) == self._served or not self._store.check([key]):
            return False
        self._served += 1
        reader, index, version, position = json.loads(self._store.get(key))
        self._note_lone_read(reader, index, tuple(position))
        if self._group is None:
            store = dist.PrefixStore("gloo", self._store)
            self._group = connect_gloo(store, self._rank, self._size, TIMEOUT)
        self._serve(reader, self._own_shard(index, version))
        return True

    def _answer(self, notice: meetings.Notice) -> None:
        if meetings.answer(self._store, notice, self._progress):
            self.missed_write = notice

    def _note_lone_read(self, reader: int, index: int, position: Position) -> None:
        """A read says nothing of later ones once a collective lies between, as a barrier does after a save."""
        own = self._progress.position()
        self._lone_reads = {where: reads for where, reads in self._lone_reads.items() if where >= own}
        self._lone_reads.setdefault(position, defaultdict(Counter))[index][reader] += 1
        if reader != self._rank:
            self.lone_readers.add(reader)

    def _serve(self, reader: int, shard: Tensor | None) -> None:
        lacking = torch.full_like(_bytes(self._size), 0)
        lacking[self._rank] = shard is None
        self._group.allreduce([lacking]).wait()
        if shard is None or lacking.any():
            if reader == self._rank:
                ranks = lacking.nonzero().flatten().tolist()
                cause = f"ranks {ranks} have dropped their shards, or have not finished the last change to them"
                self._own_request.set_exception(Zero3CkptError(cause))
        elif reader != self._rank:
            self._group.send([shard], reader, 0).wait()
        else:
            rows = _bytes(self._size * len(shard)).view(self._size, -1)
            others = [rank for rank in range(self._size) if rank != reader]
            receipts = [self._group.recv([rows[rank]], rank, 0) for rank in others]
            rows[reader] = shard
            for receipt in receipts:
                receipt.wait()
            self._own_request.set_result(rows.view(-1))

    def _own_shard(self, index: int, version: int) -> Tensor | None:
        """The shard's bytes on the host, once this rank has finished the step or write that the reader has."""
        waited = 0.0
        for pause in meetings.pauses(longest=0.05):
            if self._progress.version >= version:
                break
            if self._is_stopping or waited > TIMEOUT / 2:
                return None
            self._wake.wait(pause)
            self._wake.clear()
            waited += pause
        parameter = self._parameters.get(index)
        if parameter is None:
            return None
        shard = parameter.ds_tensor
        if shard.final_location == "nvme":
            # The swapper belongs to the program's thread. Its file is up to date between changes.
            path = parameter.nvme_swapper.id_to_path[index]
            return torch.from_file(path, size=shard.ds_numel * shard.itemsize, dtype=torch.uint8, device="cpu")
        if shard.numel() != shard.ds_numel:
            return None
        with self._own_stream(shard):
            return shard.detach().view(torch.uint8).cpu()

    def _own_stream(self, shard: Tensor) -> Any:
        """The program's stream may be stuck behind a collective that waits for the reader."""
        accelerator = get_accelerator()
        if accelerator.is_synchronized_device() or not accelerator.on_accelerator(shard):
            return nullcontext()
        if self._stream is None:
            accelerator.set_device(shard.device.index)
            self._stream = accelerator.Stream(priority=_STREAM_PRIORITY)
        return accelerator.stream(self._stream)


def _bytes(count: int) -> Tensor:
    """`zero.Init` replaces the usual constructors, in every thread."""
    return torch.empty_strided((count,), (1,), dtype=torch.uint8, device="cpu")
