"""Every wait between a GPU's streams. On CPU there are no streams, and nothing here has any effect.

[Note: streams]
The model computes on the default stream or on any that it likes, and autograd runs each hook under the stream of its
node. So the "current" stream may be a different one at every step of a call's life.

Buffers are allocated on the current stream, filled and sent on a side stream, and dropped only once the current
stream has waited for that. So their memory is free at once, however far the host runs ahead of the device.
`record_stream`, which holds memory back, is needed only where a model has streams of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._weights import Weight

Stream = Any
Event = Any
_shard_writers: dict[Stream, None] = {}  # Engines may share a shard.


class Streams:
    def __init__(self, gather_stream: Stream = None, reduce_stream: Stream = None) -> None:
        self._accelerator = get_accelerator()
        self.exist = not self._accelerator.is_synchronized_device()
        self.current: Callable[[], Stream] = self._accelerator.current_stream if self.exist else type(None)
        self._gather_stream, self._reduce_stream = gather_stream, reduce_stream
        self._gradient_writers: dict[Stream, None] = {}
        self._last_reduction: tuple[Any, Stream, Event] | None = None

    def event(self) -> Event:
        """Marks how far the current stream has got."""
        if not self.exist:
            return None
        event = self._accelerator.Event()
        event.record()
        return event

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

    # Weights

    def gathering(self) -> AbstractContextManager[Any]:
        """Inside this, shards are read and sent without holding up the computation."""
        if not self.exist:
            return nullcontext()
        stream = self._gather_stream or self.current()
        if stream != self.current():
            stream.wait_stream(self.current())
        return self._accelerator.stream(stream)

    def wait_for_shards(self) -> None:
        for writer in _shard_writers:
            if writer != (current := self.current()):
                current.wait_stream(writer)

    def shards_written(self) -> None:
        if self.exist:
            _shard_writers[self.current()] = None

    def weights_written(self, weights: Sequence[Weight]) -> None:
        if self.exist:
            made_on = (self.current(), self.event())
            for weight in weights:
                weight.made_on = made_on

    def use(self, weights: Sequence[Weight], stream: Stream = None) -> None:
        """Makes gathered weights safe to read on a stream, by default the current one."""
        if not self.exist:
            return
        stream, checked = stream or self.current(), None
        for weight in weights:
            if (made_on := weight.made_on) is not None and made_on is not checked:
                if made_on[0] == stream:
                    checked = made_on
                else:
                    stream.wait_event(made_on[1])
                    self.mark_in_use([weight.parameter], stream)

    # Gradients

    def gradient_written(self) -> None:
        if self.exist:
            self._gradient_writers[self.current()] = None

    def wait_for_gradients(self, gradients: Iterable[Tensor]) -> None:
        """A gradient is added up and reduced later than it was computed, and so maybe on another stream."""
        if self.exist:
            current = self.current()
            if others := [writer for writer in self._gradient_writers if writer != current]:
                for writer in others:
                    current.wait_stream(writer)
                self.mark_in_use(gradients)

    @contextmanager
    def reducing(self, buffers: Any = None) -> Iterator[None]:
        """Inside this, gradients are sent and added to the shards. The buffers are held until `end_reduction`."""
        if not self.exist:
            yield
            return
        self.end_reduction()
        current = self.current()
        self._reduce_stream.wait_stream(current)
        with self._accelerator.stream(self._reduce_stream):
            try:
                yield
            finally:
                self._last_reduction = (buffers, current, self.event())

    def end_reduction(self) -> None:
        """Drops the last reduction's buffers, behind a wait on the stream whose allocator gets them back."""
        if self._last_reduction is not None:
            self._last_reduction[1].wait_event(self._last_reduction[2])
            self._last_reduction = None

    def finish_reductions(self) -> None:
        """DeepSpeed reads the gradients' shards on the default stream and, with offload, on the host."""
        if self.exist:
            self._reduce_stream.synchronize()
