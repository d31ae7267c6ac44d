"""Runs the program's signal handlers in a scope of their own, and not in the middle of a backward, a step or a save."""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from zero3_ckpt._compat import subclasses
from zero3_ckpt._model.scope import Code, scope
from zero3_ckpt._patches import patch

_TIMERS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)  # These never wait, since a timeout has to interrupt.
_ACTION_BYTES = 512  # This is more than any system's `struct sigaction` takes.


class _Delayed:
    """The call of each handler that has to wait, by its signal. This is None while none has to."""

    calls: dict[int, Callable[[], Any]] | None = None


os.register_at_fork(after_in_child=lambda: setattr(_Delayed, "calls", None))  # A child never leaves the block.


@contextmanager
def delaying_handlers() -> Iterator[None]:
    """A handler that raises or saves would find half a step or half a save. A repeated signal does not wait."""
    if _Delayed.calls is not None or threading.current_thread() is not threading.main_thread():
        yield
        return
    calls: dict[int, Callable[[], Any]] = {}
    try:
        _Delayed.calls = calls
        yield
    finally:
        _Delayed.calls = None
        with ExitStack() as handlers:  # Each runs, even if an earlier one raises.
            for call in reversed(calls.values()):
                handlers.callback(call)


def follow_signal_handlers(undo: ExitStack) -> None:
    """A handler runs in the middle of other code, and would inherit its scope. The program sees only its own handlers.

    The public functions of `signal` call these two, however they were imported.
    """
    patch(undo, _signal, "signal.signal", _set_handler)
    patch(undo, _signal, "signal.getsignal", lambda get_handler, number: _unwrapped(get_handler(number)))
    if threading.current_thread() is threading.main_thread():
        for number in _signal.valid_signals():
            if callable(handler := _signal.getsignal(number)):
                _wrap_existing(number, handler)


def _wrap_existing(number: int, handler: Callable[..., Any]) -> None:
    """Setting a handler also resets the system's action, which may have flags or lead through faulthandler."""
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    sigaction(number, None, action)
    _signal.signal(number, handler)
    sigaction(number, action, None)


class _Handler:
    """Runs one of the program's signal handlers."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler = handler

    @torch.compiler.disable
    def __call__(self, number: int, frame: Any) -> None:
        if _Delayed.calls is not None and number not in _Delayed.calls and number not in _TIMERS:
            _Delayed.calls[number] = partial(self._run, number, frame)
        else:
            self._run(number, frame)

    def _run(self, number: int, frame: Any) -> None:
        with scope(Code.SIGNAL_HANDLER), subclasses.with_all_functions():
            self.handler(number, frame)


def _set_handler(set_handler: Callable[..., Any], number: int, handler: Any) -> Any:
    return _unwrapped(set_handler(number, _Handler(handler) if callable(handler) else handler))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Handler) else handler
