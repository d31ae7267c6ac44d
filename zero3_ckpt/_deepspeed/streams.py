"""Every wait between a GPU's streams. On CPU there are no streams, and nothing here has any effect.

[Note: streams]
DeepSpeed gathers on one side stream and reduces on another. The model computes on the default stream, or on any
that it likes, and autograd runs each hook under the stream of its node. So the "current" stream may be a different
one at every step of a call's life. Two rules cover that. A stream waits before it reads what another wrote. And
memory is marked with `record_stream` when a stream starts to use it, so that it can be freed from any stream later.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from deepspeed.accelerator import get_accelerator
from torch import Tensor

Stream = Any
_MOST_QUEUED_GATHERS = 3


class Streams:
    def __init__(self, gather_stream: Stream, reduce_stream: Stream) -> None:
        self._accelerator = get_accelerator()
        self.exist = not self._accelerator.is_synchronized_device()
        self._must_wait = self.exist and not self._accelerator.resolves_data_dependency()
        self._gather_stream, self._reduce_stream = gather_stream, reduce_stream
        self._has_waited_for_gathers: set[Stream] = set()
        self._gradient_writers: dict[Stream, None] = {}
        self._queued_gathers: deque[Any] = deque()

    # Weights

    def limit_queued_gathers(self) -> None:
        """The host allocates for a gather at once, so it must not run far ahead of the device, which frees."""
        if self.exist and not self._accelerator.handles_memory_backpressure():
            self._queued_gathers.append(event := self._accelerator.Event())
            event.record()
            if len(self._queued_gathers) > _MOST_QUEUED_GATHERS:
                self._queued_gathers.popleft().synchronize()

    def finishing_gather(self) -> AbstractContextManager[Any]:
        """Inside this, a gather is waited for and copied out, without holding up the computation."""
        self._has_waited_for_gathers.clear()
        return self._accelerator.stream(self._gather_stream) if self.exist else nullcontext()

    def wait_for_gathers(self) -> None:
        if self._must_wait and (current := self._accelerator.current_stream()) not in self._has_waited_for_gathers:
            current.wait_stream(self._gather_stream)
            self._has_waited_for_gathers.add(current)

    def mark_in_use(self, tensors: Iterable[Tensor]) -> None:
        """Keeps the allocator from handing their memory out again before the current stream is done with it."""
        if self.exist:
            current = self._accelerator.current_stream()
            for tensor in tensors:
                if self._accelerator.on_accelerator(tensor):
                    tensor.data.record_stream(current)

    def synchronize(self) -> None:
        """Follows a write to the shards, which gathers do not wait for. Stock does this only as a side effect."""
        if self.exist:
            self._accelerator.synchronize()
            self._gradient_writers.clear()

    # Gradients

    def gradient_written(self) -> None:
        if self.exist:
            self._gradient_writers[self._accelerator.current_stream()] = None

    def wait_for_gradients(self) -> None:
        """A gradient is added up and reduced later than it was computed, and so maybe on another stream."""
        if self._must_wait:
            current = self._accelerator.current_stream()
            for writer in self._gradient_writers:
                if writer != current:
                    current.wait_stream(writer)

    def wait_for_bucket(self) -> None:
        """A gradient in the bucket was copied there on the reduce stream."""
        if self._must_wait:
            self._accelerator.current_stream().wait_stream(self._reduce_stream)

    def make_reduction_wait(self) -> None:
        """DeepSpeed waits only when a gradient enters the bucket, and older releases only for the default stream."""
        if self._must_wait:
            self._reduce_stream.wait_stream(self._accelerator.current_stream())

    @contextmanager
    def writing_gradient_shards(self) -> Iterator[None]:
        """DeepSpeed reads the shards on the reduce stream, on the default stream and, with offload, on the host."""
        with self._accelerator.stream(self._reduce_stream) if self.exist else nullcontext():
            yield
        if self._must_wait:
            self._reduce_stream.synchronize()
