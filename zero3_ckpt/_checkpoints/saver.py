"""Stands around `save_checkpoint`, and follows a save that DeepSpeed's asynchronous writer has not finished."""

import copy
import io
import multiprocessing.util
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from zero3_ckpt._channel.ending import Ending
from zero3_ckpt._checkpoints import checksums, record
from zero3_ckpt._checkpoints.consensus import BackgroundConsensus, Consensus
from zero3_ckpt._checkpoints.save import NOT_SAVED, Save
from zero3_ckpt._compat import engines, writers
from zero3_ckpt._errors import Zero3CkptWarning
from zero3_ckpt._patches import patch


class Saver:
    """Runs one engine's saves."""

    def __init__(self, engine: engines.Engine) -> None:
        self._engine = engine
        self._background: _BackgroundSave | None = None
        self._needs_copies = False

    def save(
        self,
        stock_save: Callable[..., Any],
        /,
        save_dir: str | PathLike[str],
        tag: str | int | None = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        **options: Any,
    ) -> Any:
        engine = self._engine
        options["client_state"] = record.without_deepspeeds_tables(client_state or {})
        if exclude_frozen_parameters:  # A wrapper from before this option existed does not take it.
            options["exclude_frozen_parameters"] = True
        save_in_place = partial(stock_save, save_dir, tag=tag, save_latest=save_latest, **options)
        if not save_dir or engine.checkpoint_engine is None or not writers.saves_to_files(engine):
            return save_in_place()  # DeepSpeed refuses the first two, and another store has ways of its own.

        self.wait()
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        save = Save(engine, Path(save_dir), tag, bool(save_latest))
        if writers.is_asynchronous(engine):
            return self._save_in_background(save, stock_save, options)
        result = save.write(partial(stock_save, **options))
        if save.consensus.is_true_anywhere(save.is_deferred()):
            save.staging.discard()
            warnings.warn(
                "Something has replaced torch.save, and writes the checkpoint later or elsewhere. It gets the final "
                "paths, as on stock, so this save is not all or nothing.",
                Zero3CkptWarning,
                stacklevel=2,
            )
            return save_in_place()
        save.finish(save.consensus)
        return result

    def state_to_save(self, module_state: Any) -> Any:
        """Takes what `engine.module_state_dict` has returned."""
        return copy.deepcopy(module_state) if self._needs_copies else module_state

    def wait(self) -> None:
        """Returns once the last save has been published, or raises its error."""
        background, self._background = self._background, None
        if background is not None:
            background.join()

    def _save_in_background(self, save: Save, stock_save: Callable[..., Any], options: dict[str, Any]) -> Any:
        """The next step waits for the writer. Buffers and the client's tensors may change sooner, and are copied."""
        engine = self._engine
        options["client_state"] = _copy_on_host(options["client_state"])
        self._needs_copies = True
        try:
            result = save.write(partial(stock_save, **options))
        finally:
            self._needs_copies = False
        self._background = _BackgroundSave(engine, save)
        return result


class _BackgroundSave:
    """Owns the thread that publishes a save as soon as the writer has finished it, even if no step follows."""

    def __init__(self, engine: engines.Engine, save: Save) -> None:
        self._engine = engine
        self._writer = engine.checkpoint_engine
        self._save = save
        self._error: Exception | None = None
        self._thread: threading.Thread | None = None
        # The engine's own undo would close too soon: `destroy` waits for the writer last.
        self._undo = ExitStack()
        patch(self._undo, self._writer, "checkpoint_engine.commit", self._commit)
        patch(self._undo, self._writer, "checkpoint_engine.cleanup", self._clean_up)
        save.staging.tag_folder.mkdir(parents=True, exist_ok=True)  # The program may now put files of its own there.
        consensus = BackgroundConsensus(engine, NOT_SAVED, save.staging.save_id)
        channel = consensus.channel
        if channel.has_others and not channel.is_connected():
            self._run(save.consensus)  # The ranks can agree only in collectives, so the program has to wait.
            return
        self._thread = threading.Thread(target=self._run, args=(consensus,), name="zero3_ckpt save", daemon=True)
        self._thread.start()
        # The others would not wait for the files of a rank that has finished.
        channel.before_end.append(self._thread.join)
        self._undo.callback(channel.before_end.remove, self._thread.join)
        # The writer fetches its tensors through sockets that multiprocessing closes at a lower priority.
        at_exit = multiprocessing.util.Finalize(None, self._finish_at_exit, (channel.ending,), exitpriority=20)
        self._undo.callback(at_exit.cancel)

    def _finish_at_exit(self, ending: Ending) -> None:
        if not ending.is_failure():
            self._writer.cleanup()

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self._undo.close()
        error, self._error = self._error, None
        if error is not None:
            writers.recover(self._engine)
            raise error

    def _commit(self, commit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.join()
        return commit(*args, **kwargs)

    def _clean_up(self, clean_up: Callable[[], None]) -> None:
        """Raises the error of the job's last save, which DeepSpeed's `cleanup` would only log."""
        try:
            self.join()
        finally:
            clean_up()

    def _run(self, consensus: Consensus) -> None:
        try:
            self._save.finish(consensus, self._wait_for_files)
        except Exception as error:
            print(f"zero3_ckpt: {error}", file=sys.stderr, flush=True)  # There may be no later call to raise it.
            self._error = error

    def _wait_for_files(self) -> None:
        writers.wait_for(self._writer)
        for path in self._save.paths:
            checksums.check_archive(path)  # A tensor that changed while it was written spoils its checksum.


def _copy_on_host(client_state: dict[str, Any]) -> dict[str, Any]:
    """A device may have no room for a copy. This is what a load would make of the state anyway."""
    buffer = io.BytesIO()
    torch.serialization.save(client_state, buffer)
    buffer.seek(0)
    return torch.load(buffer, map_location="cpu", weights_only=False)
