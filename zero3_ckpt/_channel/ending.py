"""Tells whether the program has failed, which Python does not tell an exit handler, and whose end it waits for.

Two cases escape it. A rank that has started the others has to wait for them with `join` or `wait`, and not by polling.
And before Python 3.12, a failing `sys.exit(main())` counts as a finish if `main` was the first to import the patch.
"""

import functools
import gc
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from subprocess import Popen
from types import FrameType, ModuleType
from typing import Any

from torch.multiprocessing import ProcessContext

from zero3_ckpt._patches import patch, patch_item

_HANDLED_AT = "_zero3_ckpt_handled_at"
_WAITING_MODULES = ("multiprocessing.connection", "multiprocessing.synchronize")
_exit_codes: list[Any] = []


class Ending:
    """Make this while the program runs, and ask it in the handler."""

    def __init__(self) -> None:
        # This frame catches whatever ends a process that multiprocessing has started, and keeps the exit code.
        bootstrap = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is bootstrap]
        self._bootstrap = frames[0] if frames else None
        self._idle: tuple[FrameType | None, float] = (None, 0.0)  # The wait that it was last seen in, and since when.
        # A retry runs in an `except` block, or in a process forked from one. That error counts if it travels on.
        if (error := sys.exc_info()[1]) is not None:
            vars(error)[_HANDLED_AT] = id(error.__traceback__)

    def is_failure(self) -> bool:
        """This may also be asked in an `except` or `finally` block, where a child process may run its handlers."""
        error = sys.exc_info()[1]
        if error is not None and vars(error).get(_HANDLED_AT) != id(error.__traceback__):
            return not isinstance(error, SystemExit) or error.code not in (None, 0)
        if self._bootstrap is not None:
            return self._bootstrap.f_locals.get("exitcode", 0) != 0
        # A console also notes the errors that it has shown, but those have not left the outermost frame.
        uncaught = getattr(sys, "last_traceback", None)
        return (uncaught is not None and uncaught.tb_frame.f_back is None) or any(
            code not in (None, 0) for code in _exit_codes
        )

    def seconds_idle(self) -> float:
        """How long a worker of multiprocessing has been seen in one wait on a pipe or a queue, as for its next task.

        A data loader polls with a timeout, which does not count.
        """
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if self._bootstrap is None or frame is None or frame.f_globals.get("__name__") not in _WAITING_MODULES:
            frame = None
        if frame is None or frame is not self._idle[0]:
            self._idle = (frame, time.monotonic())
        return time.monotonic() - self._idle[1]

    def wait_for_threads(self) -> None:
        """One may still be saving. Unlike the main process, such a child would join them only after its handlers."""
        if self._bootstrap is not None:
            threading._shutdown()  # type: ignore[attr-defined]


def name_of(process: int) -> str:
    return f"{process} on {socket.gethostname()}"


def awaited_processes() -> list[str]:
    """The names of the children that the main thread is joining. One rank may have started the others."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    found = []
    for frame, _ in traceback.walk_stack(innermost) if innermost else ():
        owner = frame.f_locals.get("self") if frame.f_code.co_name in ("join", "wait", "communicate") else None
        if isinstance(owner, ProcessContext):
            found += owner.pids()
        elif isinstance(owner, BaseProcess | Popen):
            found.append(owner.pid)
    return list(map(name_of, found))


def install(undo: ExitStack) -> None:
    """This cannot wait for a channel, because `sys.exit(main())` looks the function up first."""
    if sys.version_info < (3, 12):
        exit_ = sys.exit
        patch(undo, sys, "sys.exit", _exit_with_an_object)
        for module in list(sys.modules.values()):  # Some have done `from sys import exit`.
            if type(module) is ModuleType and vars(module).get("exit") is exit_:
                patch_item(undo, module, "importer.exit", sys.exit)


def _exit_with_an_object(exit_: Callable[..., None], *args: Any) -> None:
    """Older Pythons make no `SystemExit` object, and so read no `code`, unless something catches the exception."""
    try:
        exit_(*args)
    except SystemExit:
        raise


@functools.cache
def note_exit_code() -> None:
    """The interpreter reads `SystemExit.code` just before it runs the handlers, when no Python frame is left.

    A note in `sys.exit` would miss `exit()` and `raise SystemExit`, and would also count an exit that is caught.
    """
    slot = vars(SystemExit)["code"]

    def read(error: SystemExit) -> Any:
        code = slot.__get__(error)
        if sys._getframe().f_back is None:
            _exit_codes.append(code)
        return code

    (attributes,) = gc.get_referents(vars(SystemExit))  # A built-in class shows only a read-only view of these.
    attributes["code"] = property(read, slot.__set__, slot.__delete__)
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
