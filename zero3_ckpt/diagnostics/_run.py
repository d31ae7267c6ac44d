"""`zero3-ckpt run`: starts a command whose Python processes patch DeepSpeed when they import it."""

import atexit
import itertools
import os
import signal
import sys
import time
import weakref
from pathlib import Path
from typing import Any, NoReturn

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._install import on_new_engine
from zero3_ckpt._switches import UNEVEN_RANKS

WATCH, CHECK_RANKS = "ZERO3_CKPT_WATCH", "ZERO3_CKPT_CHECK_RANKS"
_SECONDS_BETWEEN_SAVES = 2
_engines = itertools.count()


def run(command: list[str], watch: Path | None, rank_timeout: float | None, uneven_ranks: bool) -> NoReturn:
    """Becomes the command, so that signals and the exit code need no passing on."""
    startup = str(Path(__file__).with_name("_startup"))
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", startup)]
    os.environ["PYTHONPATH"] = os.pathsep.join([startup, *others])
    if watch is not None:
        try:
            watch.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Zero3CkptError(f"--watch cannot create {watch}: {error.strerror}. Give it a folder.") from None
        os.environ[WATCH] = str(watch.resolve())
    if rank_timeout is not None:
        os.environ[CHECK_RANKS] = str(rank_timeout)
    if uneven_ranks:
        os.environ[UNEVEN_RANKS] = "1"
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(
            f"zero3-ckpt: cannot run {command[0]}: {error.strerror}. Give a program, such as python.", file=sys.stderr
        )
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def activate() -> None:
    """Runs in each of the command's processes, once it has imported DeepSpeed."""
    import zero3_ckpt.patch

    folder, timeout = os.environ.get(WATCH), os.environ.get(CHECK_RANKS)
    if not folder and not timeout:
        return
    try:
        seconds = float(timeout or 0)
    except ValueError:
        raise Zero3CkptError(f"{CHECK_RANKS}={timeout!r} is no number. Set it to the timeout in seconds.") from None

    def observe(engine: Any) -> None:
        if engine.zero_optimization_partition_weights():
            if folder:
                _watch_into(Path(folder), engine)
            if seconds:
                zero3_ckpt.check_ranks(engine, seconds)

    on_new_engine(observe)


def _watch_into(folder: Path, engine: Any) -> None:
    from zero3_ckpt.diagnostics._watch import Watcher

    index = next(_engines)
    path = folder / f"rank{engine.global_rank}{f'-engine{index}' if index else ''}.json"
    saved_at, process = 0.0, os.getpid()

    def save_now_and_then(report: Any) -> None:
        """When one rank dies, the launcher kills the others before their exit handlers run."""
        nonlocal saved_at
        if report.steps < 4 or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            report.save(path)
            saved_at = time.monotonic()

    watcher = Watcher(engine, save_now_and_then)
    watcher.publish()
    report, watching = watcher.report, weakref.ref(watcher)  # a destroyed engine's model must not live until exit

    def save_at_exit() -> None:
        if os.getpid() == process:  # not a forked data loader
            if (alive := watching()) is not None:
                alive.stop()
            report.save(path)

    atexit.register(save_at_exit)
