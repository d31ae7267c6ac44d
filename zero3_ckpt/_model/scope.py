"""Whose code the calling thread is running. Only DeepSpeed's own sees a released parameter as empty."""

import _signal  # type: ignore[import-not-found]
import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from typing import Any

import torch

from zero3_ckpt._compat import subclasses
from zero3_ckpt._patches import patch

_ACTION_BYTES = 512  # This is more than any system's `struct sigaction` takes.


class Code(Enum):
    """The kinds of code that are treated differently."""

    USER = "the user's"
    DEEPSPEED = "DeepSpeed's own"
    SIGNAL_HANDLER = "the user's, which may have interrupted anything and so must start no collective"


class _Running(threading.local):
    """The kind of code that each thread is in."""

    code = Code.USER


running = _Running()


@contextmanager
def scope(code: Code) -> Iterator[None]:
    before = running.code
    running.code = code
    try:
        yield
    finally:
        running.code = before


@contextmanager
def outside_deepspeed() -> Iterator[None]:
    """Surrounds the user's code that DeepSpeed's may be calling."""
    with scope(Code.USER if is_deepspeed() else running.code):
        yield


def is_deepspeed() -> bool:
    return running.code is Code.DEEPSPEED


def is_signal_handler() -> bool:
    return running.code is Code.SIGNAL_HANDLER


def follow_signal_handlers(undo: ExitStack) -> None:
    """A handler runs in the middle of other code, and would inherit its scope. The program sees only its own handlers.

    The public functions of `signal` call these two, however they were imported.
    """
    patch(undo, _signal, "signal.signal", _set_handler)
    patch(undo, _signal, "signal.getsignal", lambda get_handler, number: _unwrapped(get_handler(number)))
    if threading.current_thread() is threading.main_thread():
        for number in _signal.valid_signals():
            if _is_the_programs(handler := _signal.getsignal(number)):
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
    def __call__(self, *args: Any) -> Any:
        with scope(Code.SIGNAL_HANDLER), subclasses.with_all_functions():
            return self.handler(*args)


def _set_handler(set_handler: Callable[..., Any], number: int, handler: Any) -> Any:
    return _unwrapped(set_handler(number, _Handler(handler) if _is_the_programs(handler) else handler))


def _is_the_programs(handler: Any) -> bool:
    return callable(handler) and handler is not _signal.default_int_handler


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Handler) else handler
