"""Whose code the calling thread is running. Only DeepSpeed's own sees a released parameter as empty."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from types import FrameType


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


def calling_frame() -> FrameType:
    """The innermost frame that is neither torch's nor this package's."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(("zero3_ckpt.", "torch.")):
        frame = frame.f_back
    return frame


def is_deepspeed() -> bool:
    return running.code is Code.DEEPSPEED


def is_signal_handler() -> bool:
    return running.code is Code.SIGNAL_HANDLER
