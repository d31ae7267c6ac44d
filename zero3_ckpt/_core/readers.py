"""Tells the threads that run a model from those that only look at it.

A data loader's thread may ask for a weight's device. It does so at a different moment on each rank, and so must not
start a gather. A thread that a forward has started is part of that forward, and needs the weights that it reads.
"""

import threading
import weakref


class Readers:
    """The threads whose reads of one model's parameters gather them."""

    def __init__(self) -> None:
        self._callers: set[int] = set()
        self._workers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._older_than_the_call: list[threading.Thread] = []

    def call_began(self) -> None:
        """Call this when the model's outermost call begins."""
        self._callers.clear()
        self._older_than_the_call = threading.enumerate()

    def module_called(self) -> None:
        self._callers.add(threading.get_ident())

    def include_this_thread(self) -> bool:
        if threading.get_ident() in self._callers:
            return True
        thread = threading.current_thread()
        if thread not in self._older_than_the_call:
            self._workers.add(thread)  # A pool's worker goes on serving later calls.
        return thread in self._workers
