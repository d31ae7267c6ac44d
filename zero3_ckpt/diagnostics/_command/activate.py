"""Turns on the patch, the watch and the guard in a process whose script mentions none of them."""

import atexit
import itertools
import os
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from zero3_ckpt._errors import Zero3CkptError

WATCH = "ZERO3_CKPT_WATCH"
CHECK_RANKS = "ZERO3_CKPT_CHECK_RANKS"
NO_ENGINE_YET = "ZERO3_CKPT_NO_ENGINE_YET"  # This names a file, which the first ZeRO-3 engine removes.
_SECONDS_BETWEEN_SAVES = 2
_PROMPT_SAVES = 9  # A report is saved at its start and twice a step, so these cover the first four steps.
_engines = itertools.count()
_reports: list[Any] = []


def activate() -> None:
    """Runs once the process has imported DeepSpeed."""
    import zero3_ckpt.patch
    from zero3_ckpt._engine.constructors import on_new_engine

    folder = os.environ.get(WATCH)
    timeout = os.environ.get(CHECK_RANKS)
    try:
        seconds = float(timeout or 0)
    except ValueError:
        raise Zero3CkptError(f"{CHECK_RANKS}={timeout!r} is no number. Set it to the timeout in seconds.") from None

    def observe(engine: Any) -> None:
        if engine.zero_optimization_partition_weights():
            with suppress(KeyError, OSError):
                os.unlink(os.environ[NO_ENGINE_YET])
            if folder:
                _watch_into(Path(folder), engine)
            if seconds:
                zero3_ckpt.check_ranks(engine, seconds)

    on_new_engine(ExitStack(), observe)


def _watch_into(folder: Path, engine: Any) -> None:
    from zero3_ckpt.diagnostics._watching.watcher import Watcher

    index = next(_engines)
    path = folder / f"rank{engine.global_rank}{f'-engine{index}' if index else ''}.json"
    saved_at = 0.0
    process = os.getpid()
    saves = itertools.count()

    has_failed = False

    def save(report: Any) -> None:
        nonlocal has_failed
        try:
            report.save(path)
        except OSError as error:
            if not has_failed:  # This is no warning, because warnings may be errors, and the job has to go on.
                print(f"zero3-ckpt: cannot write {path}: {error.strerror}. Training goes on.", file=sys.stderr)
            has_failed = True

    def save_now_and_then(report: Any) -> None:
        """When one rank dies, the launcher kills the others before their exit handlers run."""
        nonlocal saved_at
        if next(saves) < _PROMPT_SAVES or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            save(report)
            saved_at = time.monotonic()

    watcher = Watcher(engine, save_now_and_then)
    watcher.report.engine = index
    watcher.report.completed = False
    watcher.publish()
    report = watcher.report
    watching = weakref.ref(watcher)  # A destroyed engine's model must not live until exit.
    _reports.append(report)

    def save_at_exit() -> None:
        if os.getpid() == process:  # A forked data loader must not save.
            report.error = _last_error()
            report.completed = not report.error and not any(map(_stopped_before_its_step, _reports))
            if (alive := watching()) is not None:
                alive.stop()
            save(report)

    atexit.register(save_at_exit)


def _last_error() -> str:
    """A script may catch an error and exit by itself, so one that ended any engine's last forward counts too."""
    from zero3_ckpt.diagnostics._watching.watcher import describe_error

    if (uncaught := getattr(sys, "last_value", None)) is not None:
        return describe_error(uncaught)
    return next((report.error for report in _reports if report.error), "")


def _stopped_before_its_step(report: Any) -> bool:
    """This is the sign of an error in backward that the script has caught."""
    return bool(report.has_optimizer and report.backward_peak_bytes and not report.steps)
