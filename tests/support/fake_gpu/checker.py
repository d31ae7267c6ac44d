"""Finds unordered accesses to memory, with torch's own vector clocks."""

import itertools
import sys
import weakref
from dataclasses import dataclass, field
from pathlib import Path

from torch.cuda._sanitizer import StreamSynchronizations

serial = itertools.count(1)


@dataclass
class Access:
    stream: object
    tick: int
    writes: bool
    span: range  # In bytes. Gaps between strides count as touched.
    site: str

    def __str__(self):
        return f"{'write' if self.writes else 'read'} on {self.stream.name} in {self.site}"

    def overlaps(self, other):
        return self.span.start < other.span.stop and other.span.start < self.span.stop

    def supersedes(self, other):
        return self.span.start <= other.span.start and other.span.stop <= self.span.stop and self.writes >= other.writes


@dataclass
class Allocation:
    pool: object  # The stream that allocated it, if that was seen.
    on_host: bool = False
    accesses: list = field(default_factory=list)
    recorded_streams: set = field(default_factory=set)


class Checker:
    """A race is two unordered accesses, one of them a write. A reuse is an allocation that may get memory in use."""

    def __init__(self):
        self.order = StreamSynchronizations()
        self.reports, self.busy_streams = set(), set()
        self._allocations, self._freed_while_in_use = {}, {}

    def allocation(self, tensor, pool=None):
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._allocations:
            self._allocations[key] = Allocation(pool)
            weakref.finalize(storage, self._free, key).atexit = False
            # In the worst case, it gets any memory that has gone back to this stream's pool.
            for access in self._freed_while_in_use.pop(pool, ()):
                if not self._follows(pool, access):
                    self.reports.add(f"reuse: {access}, then an allocation on {pool.name}")
        return self._allocations[key]

    def launch(self, stream, reads, writes):
        tick, site = next(serial), _caller()
        self.order.update_seq_num(stream.id, tick)
        self.busy_streams.add(stream.name)
        for is_write, tensors in ((False, reads), (True, writes)):
            for tensor in tensors:
                self._access(self.allocation(tensor), Access(stream, tick, is_write, _span(tensor), site))

    def _access(self, allocation, new):
        kept = [new]
        for old in allocation.accesses:
            is_ordered = self._follows(new.stream, old)
            if not is_ordered and (old.writes or new.writes) and new.overlaps(old):
                self.reports.add(f"race: {old}, then {new}")
            if not (is_ordered and new.supersedes(old)):
                kept.append(old)
        allocation.accesses = kept

    def _free(self, key):
        allocation = self._allocations.pop(key)
        if allocation.pool is not None and not allocation.on_host:
            waited_for = {allocation.pool, *allocation.recorded_streams}
            unsafe = [a for a in allocation.accesses if not any(self._follows(stream, a) for stream in waited_for)]
            self._freed_while_in_use.setdefault(allocation.pool, []).extend(unsafe)

    def _follows(self, stream, access):
        return self.order.is_ordered_after(stream.id, access.tick, access.stream.id)


def _span(tensor):
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())


def _caller():
    frame = sys._getframe()
    while any(part in frame.f_code.co_filename for part in ("/torch/", "/fake_gpu/", "/deepspeed/comm/")):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).stem}.{frame.f_code.co_name}"


CHECKER = Checker()
