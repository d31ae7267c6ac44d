"""Stands around `engine.save_checkpoint`. DeepSpeed writes into a staging folder, which is published once it is whole.

See [Note: staging].
"""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import torch.distributed as dist

from zero3_ckpt._checkpoints import checksums, files, record
from zero3_ckpt._checkpoints.consensus import Consensus
from zero3_ckpt._checkpoints.staging import Staging, publish, whole_among
from zero3_ckpt._compat import engines
from zero3_ckpt._patching.patches import patch

_NOT_SAVED = (
    "The checkpoint was not saved, and the earlier ones are as they were. See that the folder can be written, and "
    "that its disk has room for the new checkpoint beside the one that it replaces."
)
_NOT_PUBLISHED = (
    "A save could not be moved to its place. The last whole checkpoint still loads, and the next save into that "
    "folder tries again."
)


class Saver:
    """Runs one engine's saves, and follows the one that an asynchronous writer has not finished."""

    def __init__(self, engine: engines.Engine) -> None:
        self._engine = engine
        self._is_writing = False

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
        client_state = record.without_deepspeeds_tables(client_state or {})
        options |= {"client_state": client_state, "exclude_frozen_parameters": exclude_frozen_parameters}
        if not save_dir or engine.checkpoint_engine is None or not engines.saves_to_files(engine):
            # DeepSpeed refuses the first two, and another store has ways of its own.
            return stock_save(save_dir, tag=tag, save_latest=save_latest, **options)
        self._wait_for_the_writer()
        tag = f"global_step{engine.global_steps}" if tag is None else str(tag)
        save = Save(engine, Path(save_dir), tag, bool(save_latest))
        result = save.write(stock_save, options)
        if engines.pending_save(engine) is None:
            save.finish()
        else:
            self._finish_at_commit(save)
        return result

    def after_the_last_save(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._wait_for_the_writer()
        return method(*args, **kwargs)

    def _wait_for_the_writer(self) -> None:
        if self._is_writing:
            self._engine.checkpoint_engine.commit(engines.pending_save(self._engine))

    def _finish_at_commit(self, save: "Save") -> None:
        """DeepSpeed waits for an asynchronous writer at the next step, or after `destroy` has undone all else."""
        undo = ExitStack()

        def commit(wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                return wait(*args, **kwargs)
            finally:
                # DeepSpeed may raise after it has waited, if the process group is gone.
                if engines.pending_save(self._engine) is None:
                    undo.close()
                    self._is_writing = False
                    save.finish()

        save.staging.tag_folder.mkdir(parents=True, exist_ok=True)  # The program may now put files of its own there.
        patch(undo, self._engine.checkpoint_engine, "checkpoint_engine.commit", commit)
        self._is_writing = True


class Save:
    """One call of `save_checkpoint` on one rank. It orders the steps, which all ranks take together."""

    def __init__(self, engine: engines.Engine, save_dir: Path, tag: str, sets_latest: bool) -> None:
        self._engine = engine
        self._writing = Consensus(engine, _NOT_SAVED, is_save=True)
        self._publishing = Consensus(engine, _NOT_PUBLISHED, is_save=True)
        # This draws on no generator that the program has seeded.
        save_id, first_sets_latest = self._writing.first_ranks([secrets.randbits(62), int(sets_latest)])
        self.staging = Staging.new(save_dir.absolute(), tag, save_id, dist.get_rank(), bool(first_sets_latest))
        self._paths: list[Path] = []
        self._error: Exception | None = None

    def write(self, stock_save: Callable[..., Any], options: dict[str, Any]) -> Any:
        staging = self.staging
        with ExitStack() as on_failure:
            on_failure.callback(staging.remove_own_part)
            with self._writing.all_or_none():
                staging.create()
            self._clear_leftovers()
            with self._writing.all_or_none():
                staging.write_plan()
            with ExitStack() as undo:
                patch(undo, self._engine.checkpoint_engine, "checkpoint_engine.save", self._write_file)
                patch(undo, self._engine, "engine._copy_recovery_script", self._unless_failed)
                result = stock_save(str(staging.own_part), tag=staging.staged_tag, save_latest=False, **options)
            on_failure.callback(staging.remove)  # DeepSpeed ends with a barrier, so no rank is still writing.
            with self._writing.all_or_none():
                if self._error is not None:
                    raise self._error
            on_failure.pop_all()
        return result

    def finish(self) -> None:
        """Call this once this rank's files have been written."""
        if not dist.is_initialized():
            checksums.check_none_is_cut_off(self._paths)
            self.staging.publish_alone()
            return
        try:
            with self._writing.all_or_none():
                checksums.check_none_is_cut_off(self._paths)
                if self._engine.zero_nvme_offload_optimizer():
                    self.staging.check_swap_files_differ()
                self.staging.flush_if_it_replaces()
        except Exception:
            self.staging.remove()
            raise
        publish([self.staging], self._publishing)

    def _clear_leftovers(self) -> None:
        """Finishes what killed saves had written whole, and deletes the rest, before this one needs the space."""
        own = self.staging
        found = Staging.all_in(own.path.parent) if own.is_owned else []
        leftovers = [other for other in found if other.save_id != own.save_id and other.take_over(own.plan.tag)]
        if self._publishing.is_true_everywhere(not leftovers):
            return
        whole = whole_among(leftovers, self._publishing)
        for staging in leftovers:
            if staging not in whole:
                staging.remove()
        publish(whole, self._publishing)

    def _write_file(self, save: Callable[..., None], state_dict: Any, path: str) -> None:
        self._paths.append(Path(path))
        files.drop_from_page_cache(self.staging.tag_folder / Path(path).name)
        self._unless_failed(lambda: save(record.added_to(state_dict, self._engine, self.staging.save_id), path))

    def _unless_failed(self, write: Callable[..., Any], *args: Any) -> None:
        """Keeps an error for later, since a rank that raised now would leave the others in DeepSpeed's barrier."""
        try:
            if self._error is None:
                write(*args)
        except Exception as error:
            self._error = error
