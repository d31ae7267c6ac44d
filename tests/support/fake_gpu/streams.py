"""Streams and events that only keep track of order, and autograd's rules for streams."""

import contextlib
import sys
import threading
from pathlib import Path

import torch

from tests.support.fake_gpu.checker import CHECKER, serial


class Event:
    def __init__(self, **_):
        self.id = next(serial)
        CHECKER.order.create_event(self.id)

    def record(self, stream=None):
        CHECKER.order.record_state(self.id, (stream or current_stream()).id)
        return self

    def query(self):
        return False  # The device is as far behind as the program lets it be.

    def synchronize(self):
        CHECKER.order.all_streams_wait_for_event(self.id)

    def wait(self, stream=None):
        CHECKER.order.stream_wait_for_event((stream or current_stream()).id, self.id)


class Stream:
    def __init__(self, name=None, **_):
        maker = Path(sys._getframe(1).f_code.co_filename).stem
        self.id, self.name = next(serial), name or {"stage3": "reduce", "streams": "gather"}.get(maker, maker)
        CHECKER.order.create_stream(self.id)

    def wait_stream(self, other):
        Event().record(other).wait(self)

    def wait_event(self, event):
        event.wait(self)

    def synchronize(self):
        CHECKER.order.all_streams_wait_for_stream(self.id)


COMPUTE, NCCL, HOST, SIDE = map(Stream, ("compute", "nccl", "host", "side"))


class _Entered(threading.local):
    """As on a GPU, each thread has its own current stream. The channel's thread enters one to serve a lone read."""

    def __init__(self):
        self.streams = []


_entered = _Entered()


def current_stream():
    return _entered.streams[-1] if _entered.streams else AUTOGRAD.stream()


@contextlib.contextmanager
def on_stream(stream):
    _entered.streams.append(stream or current_stream())
    first = torch.autograd._get_sequence_nr()
    try:
        yield
    finally:
        left = _entered.streams.pop()
        for number in range(first, torch.autograd._get_sequence_nr()):
            AUTOGRAD.stream_of.setdefault(number, left)


def _key(node):
    return id(node.variable) if hasattr(node, "variable") else node._sequence_nr()


class Autograd:
    """A node runs on its forward's stream, which first waits for the streams that gave it a gradient.

    This matters only for models with a stream of their own, and does not cover their reentrant checkpoints.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.stream_of, self._events_for, self._leaf_streams, self._finished = {}, {}, set(), None

    def stream(self):
        node = torch._C._current_autograd_node() if self.stream_of else None
        if node is None:
            while self._leaf_streams:  # Before the final callbacks, the caller waits for the accumulators.
                COMPUTE.wait_stream(self._leaf_streams.pop())
            return COMPUTE
        stream = self.stream_of.get(_key(node), COMPUTE)
        for event in self._events_for.pop(_key(node), ()):
            event.wait(stream)
        return stream

    def is_summing(self):
        """After a node's hooks, the engine adds up gradients with waits of its own."""
        node = torch._C._current_autograd_node() if self._finished is not None else None
        return node is not None and _key(node) == self._finished

    def follow(self, loss):
        nodes, stack = {}, [loss.grad_fn] if self.stream_of else []
        while stack:
            if (node := stack.pop()) is not None and _key(node) not in nodes:
                nodes[_key(node)] = node
                stack += [child for child, _ in node.next_functions]
        for key, node in sorted(nodes.items()):
            for child, _ in node.next_functions:
                if hasattr(child, "variable"):  # An accumulator gets the stream of its first use.
                    self.stream_of.setdefault(_key(child), self.stream_of.get(key, COMPUTE))
            node.register_prehook(self._starting)

    def _starting(self, _):
        self.stream()
        torch._C._current_autograd_node().register_hook(self._ending)  # Registered now, it follows every other hook.

    def _ending(self, gradients, _):
        node, done = torch._C._current_autograd_node(), Event().record()
        self._finished = _key(node)
        for (child, _), gradient in zip(node.next_functions, gradients, strict=True):
            if child is not None and gradient is not None:
                self._events_for.setdefault(_key(child), []).append(done)
                gradient.record_stream(self.stream_of.get(_key(child), COMPUTE))
        if hasattr(node, "variable"):
            self._leaf_streams.add(self.stream())


AUTOGRAD = Autograd()
