"""Every wait between a GPU's streams. On CPU there are no streams, and nothing here has any effect.

[Note: streams]
The model computes on the default stream or on any that it likes, and autograd runs each hook under the stream of its
node. So the "current" stream may be a different one at every step of a call's life.

Buffers are allocated on the current stream, filled and sent on a side stream, and dropped only once the current
stream has waited for that. So their memory is free at once, however far the host runs ahead of the device.
`record_stream`, which holds memory back, is needed only where a model has streams of its own, and in
`gathering_apart`, which therefore limits how far the host runs ahead.

[Note: the first collective of a pass]
Another rank may still be in the user's code, and read a weight alone. This rank's thread then has to copy its shard to
the host while a collective spins. On an H100 that copy can hang if more work is queued behind the collective, and does
if the program launches a kernel that CUDA has yet to load. So the host waits for the first collective of each forward
and backward before it queues anything else. Once that has ended, every rank is in the pass.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.param import ShardedParam

Stream = Any
Event = Any
_shard_writers: dict[Stream, None] = {}  # Engines may share a shard.
_MOST_GATHERS_AHEAD = 2


class Streams:
    """Owns one model's side streams. Whoever writes or reads a weight or a gradient asks this for the wait."""

    def __init__(self, reduce_stream: Stream = None) -> None:
        """`reduce_stream` is the optimizer's own, if the model has one."""
        self._accelerator = get_accelerator()
        self.exist = not self._accelerator.is_synchronized_device()
        self.current: Callable[[], Stream] = self._accelerator.current_stream if self.exist else lambda: None
        self._device = self._accelerator.current_device()
        self._reduce_stream = reduce_stream
        self._gathers_ahead: deque[Event] = deque()
        self._gradient_writers: dict[Stream, None] = {}
        self._check_writers: dict[Stream, None] = {}
        self._are_others_here = True
        self._reductions: list[tuple[Any, Stream, Event]] = []

    # torch hands out its 32 streams in turn, to NCCL too. So these two are taken only when they are needed.

    @cached_property
    def _gather_stream(self) -> Stream:
        return self._accelerator.Stream()

    @cached_property
    def _apart_stream(self) -> Stream:
        return self._accelerator.Stream()

    def use_own_device(self) -> None:
        """A new thread starts on device 0, whichever rank it belongs to."""
        if self.exist and self._accelerator.current_device() != self._device:
            self._accelerator.set_device(self._device)

    def event(self) -> Event:
        """Marks how far the current stream has got."""
        if not self.exist:
            return None
        event = self._accelerator.Event()
        event.record()
        return event

    @outside_modes
    def mark_in_use(self, tensors: Iterable[Tensor], stream: Stream = None) -> None:
        """Keeps the allocator from handing their memory out again before the stream is done with it."""
        if self.exist:
            stream = stream or self.current()
            for tensor in tensors:
                if self._accelerator.on_accelerator(tensor):
                    tensor.data.record_stream(stream)

    def synchronize(self) -> None:
        """Follows a write that any stream, or the host, may read next. Stock does this only as a side effect."""
        if self.exist:
            self._accelerator.synchronize()
            _shard_writers.clear()
            self._gradient_writers.clear()

    def pass_begins(self) -> None:
        self._are_others_here = not self.exist

    def wait_if_first_collective(self) -> None:
        """Call this right after each, on its stream. See [Note: the first collective of a pass]."""
        if not self._are_others_here:
            self.current().synchronize()
            self._are_others_here = True

    # Weights

    def gathering(self) -> AbstractContextManager[Any]:
        """Inside this, shards are read and sent without holding up the computation."""
        if not self.exist:
            return nullcontext()
        self._gather_stream.wait_stream(self.current())
        return self._accelerator.stream(self._gather_stream)

    def gathering_apart(self, reads_device: bool) -> AbstractContextManager[Any]:
        """Like `gathering`, for a gather that allocates its own buffers, or whose upload blocks the host.

        Such an upload returns only when its stream has caught up, so this stream does not wait for the computation
        unless `reads_device` says that a shard is there.
        """
        if not self.exist:
            return nullcontext()
        self._gathers_ahead.append(self.event())
        if len(self._gathers_ahead) > _MOST_GATHERS_AHEAD:
            self._gathers_ahead.popleft().synchronize()
        if reads_device:
            self._apart_stream.wait_stream(self.current())
        return self._accelerator.stream(self._apart_stream)

    def wait_for_shards(self) -> None:
        for writer in _shard_writers:
            if writer != (current := self.current()):
                current.wait_stream(writer)

    def shards_written(self) -> None:
        if self.exist:
            _shard_writers[self.current()] = None

    def weights_written(self, weights: Sequence[ShardedParam]) -> None:
        if self.exist:
            ShardedParam.written_on(weights, self.current(), self.event())

    def use(self, weights: Sequence[ShardedParam], stream: Stream = None) -> None:
        """Makes gathered weights safe to read on a stream, by default the current one."""
        if not self.exist:
            return
        stream = stream or self.current()
        on_this_stream = None  # Comparing streams is slow, and the weights of one all-gather share their `made_on`.
        for weight in weights:
            made_on = weight.made_on
            if made_on is None or made_on is on_this_stream:
                continue
            writer, written = made_on
            if writer == stream:
                on_this_stream = made_on
            else:
                stream.wait_event(written)
                self.mark_in_use([weight.parameter], stream)

    # Gradients

    def gradient_written(self) -> None:
        if self.exist:
            self._gradient_writers[self.current()] = None

    def wait_for_gradients(self, gradients: Iterable[Tensor]) -> None:
        """A gradient is added up and reduced later than it was computed, and so maybe on another stream."""
        self._wait_for(self._gradient_writers, gradients)

    @contextmanager
    def reducing(self, buffers: Any = None) -> Iterator[None]:
        """Inside this, gradients are sent and added to the shards. The buffers are held until `end_reduction`."""
        if not self.exist:
            yield
            return
        current = self.current()
        self._reduce_stream.wait_stream(current)
        with self._accelerator.stream(self._reduce_stream):
            try:
                yield
            finally:
                self._reductions.append((buffers, current, self.event()))

    def end_reduction(self) -> None:
        """Drops the buffers of earlier reductions, behind a wait on the stream whose allocator gets them back."""
        for _, stream, done in self._reductions:
            stream.wait_event(done)
        self._reductions.clear()

    def finish_reductions(self) -> None:
        """DeepSpeed reads the gradients' shards on the default stream and, with offload, on the host."""
        if self.exist:
            self._reduce_stream.synchronize()

    # The self-check

    def check_written(self) -> None:
        if self.exist:
            self._check_writers[self.current()] = None

    def wait_for_checks(self, results: Iterable[Tensor]) -> None:
        """A checksum is computed on the stream of the call that it checks, and read later, maybe on another."""
        self._wait_for(self._check_writers, results)

    def _wait_for(self, writers: Iterable[Stream], tensors: Iterable[Tensor]) -> None:
        if self.exist:
            current = self.current()
            if others := [writer for writer in writers if writer != current]:
                for writer in others:
                    current.wait_stream(writer)
                self.mark_in_use(tensors)
