"""`zero3-ckpt run`: starts a command whose Python processes patch DeepSpeed when they import it."""

import atexit
import itertools
import os
import signal
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._install import on_new_engine
from zero3_ckpt._switches import UNEVEN_RANKS

WATCH, CHECK_RANKS = "ZERO3_CKPT_WATCH", "ZERO3_CKPT_CHECK_RANKS"
RUN_MARKER = ".zero3_ckpt_run"  # Its time tells the reports of the latest run from older ones.
_NO_ENGINE_YET = "ZERO3_CKPT_NO_ENGINE_YET"  # This names a file, which the first ZeRO-3 engine removes.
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
            (watch / RUN_MARKER).touch()
        except OSError as error:
            raise Zero3CkptError(f"--watch cannot write to {watch}: {error.strerror}. Give it a folder.") from None
        os.environ[WATCH] = str(watch.resolve())
    if rank_timeout is not None:
        os.environ[CHECK_RANKS] = str(rank_timeout)
    if uneven_ranks:
        os.environ[UNEVEN_RANKS] = "1"
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    marker = _report_at_exit_if_no_engine()
    try:
        os.execvp(command[0], command)
    except OSError as error:
        marker.unlink()
        print(
            f"zero3-ckpt: cannot run {command[0]}: {error.strerror}. Give a program, such as python.", file=sys.stderr
        )
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _report_at_exit_if_no_engine() -> Path:
    """Leaves a small process behind, which wakes when the command ends and closes its end of a pipe."""
    descriptor, name = tempfile.mkstemp(prefix="zero3_ckpt.")
    os.close(descriptor)
    os.environ[_NO_ENGINE_YET], marker = name, Path(name)
    read_end, write_end = os.pipe()
    os.set_inheritable(write_end, True)
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(read_end)
        return marker
    try:
        if not os.fork():  # A grandchild is nothing that the command would wait for.
            os.close(write_end)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            os.read(read_end, 1)
            marker.unlink()  # This raises if an engine has removed it.
            os.write(2, b"zero3-ckpt: the command made no ZeRO-3 engine on this machine, so nothing was patched.\n")
    finally:
        os._exit(0)


def activate() -> None:
    """Runs in each of the command's processes, once it has imported DeepSpeed."""
    import zero3_ckpt.patch

    folder, timeout = os.environ.get(WATCH), os.environ.get(CHECK_RANKS)
    try:
        seconds = float(timeout or 0)
    except ValueError:
        raise Zero3CkptError(f"{CHECK_RANKS}={timeout!r} is no number. Set it to the timeout in seconds.") from None

    def observe(engine: Any) -> None:
        if engine.zero_optimization_partition_weights():
            with suppress(KeyError, OSError):
                os.unlink(os.environ[_NO_ENGINE_YET])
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
        if report.steps < 4 or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            save(report)
            saved_at = time.monotonic()

    watcher = Watcher(engine, save_now_and_then)
    watcher.report.engine, watcher.report.completed = index, False
    watcher.publish()
    report, watching = watcher.report, weakref.ref(watcher)  # a destroyed engine's model must not live until exit

    def save_at_exit() -> None:
        if os.getpid() == process:  # not a forked data loader
            # A script may catch the error and exit by itself, so a backward that led to no step counts as a crash too.
            report.completed = not hasattr(sys, "last_value") and bool(report.steps or not report.backward_peak_bytes)
            if (alive := watching()) is not None:
                alive.stop()
            save(report)

    atexit.register(save_at_exit)
