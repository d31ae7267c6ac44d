"""One save. DeepSpeed writes it into a staging folder, which is published once it is whole. See [Note: staging]."""

import os
import secrets
import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from zero3_ckpt._checkpoints import checksums, files, leftovers, record
from zero3_ckpt._checkpoints.consensus import Consensus
from zero3_ckpt._checkpoints.staging import NewStaging, Plan, path_hash, publish
from zero3_ckpt._compat import engines, writers
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._patches import patch

NOT_SAVED = (
    "The checkpoint was not saved, and the earlier ones are as they were. See that the folder can be written, and "
    "that its disk has room for the new checkpoint beside the one that it replaces."
)
_NOT_PUBLISHED = (
    "A save could not be moved to its place. The last whole checkpoint still loads, and the next save into that "
    "folder tries again."
)


class Save:
    """One call of `save_checkpoint` on one rank. It orders the steps, which all ranks take together."""

    def __init__(self, engine: engines.Engine, save_dir: Path, tag: str, save_latest: bool) -> None:
        self._engine = engine
        self.consensus = consensus = Consensus(engine, NOT_SAVED, is_save=True)
        # This draws on no generator that the program has seeded.
        save_id, first_saves_latest = consensus.first_ranks([secrets.randbits(60), int(save_latest)])
        # Under a tag that only some ranks use, `latest` would name a part of a checkpoint.
        sets_latest = consensus.is_same_everywhere(path_hash(tag)) and bool(first_saves_latest)
        self._has_one_destination = consensus.is_same_everywhere(path_hash(os.path.realpath(save_dir / tag)))
        self._replaces_every_copy = False
        plan = Plan(tag, sets_latest)
        self.staging = NewStaging(save_dir.absolute(), plan, save_id, dist.get_rank(), writers.is_asynchronous(engine))
        self._has_swap_files = engine.zero_nvme_offload_optimizer()
        self._thread = threading.current_thread()
        self._error: Exception | None = None
        self.paths: list[Path] = []

    def write(self, stock_save: Callable[..., Any]) -> Any:
        staging = self.staging
        with ExitStack() as on_failure:
            on_failure.callback(staging.discard_own_part)
            on_failure.callback(writers.recover, self._engine)
            with self.consensus.all_or_none():
                staging.create()
            leftovers.clear(staging, self.consensus.with_outcome(_NOT_PUBLISHED))
            with self.consensus.all_or_none():
                staging.write_plan()
            if not self._has_one_destination:
                self._replaces_every_copy = self._all_find_the_same_checkpoint()
            with ExitStack() as undo:
                patch(undo, self._engine.checkpoint_engine, "checkpoint_engine.save", self._write_file)
                patch(undo, self._engine, "engine._copy_recovery_script", self._unless_failed)
                if self._has_swap_files:
                    patch(undo, shutil, "shutil.copytree", self._copy_swap_files)
                result = stock_save(str(staging.own_part), tag=staging.staged_tag, save_latest=False)
            on_failure.callback(staging.discard)  # DeepSpeed ends with a barrier, so no rank is still writing.
            with self.consensus.all_or_none():
                if self._error is not None:
                    raise self._error
            on_failure.pop_all()
        return result

    def is_deferred(self) -> bool:
        """Whether a replacement for `torch.save` has yet to begin one of this rank's files, or to close it."""
        if torch.save is torch.serialization.save:
            return False
        if not all(map(Path.exists, self.paths)):
            return True
        return any(Path(file.path) in map(Path.resolve, self.paths) for file in psutil.Process().open_files())

    def finish(self, consensus: Consensus, wait_for_files: Callable[[], None] = lambda: None) -> None:
        try:
            with consensus.all_or_none():
                wait_for_files()
                checksums.check_none_is_cut_off(self.paths)
            with consensus.all_or_none():
                self._check_no_file_is_lost()
                self.staging.prepare_to_publish()
        except Exception:
            self.staging.discard()
            raise
        publish([self.staging], consensus.with_outcome(_NOT_PUBLISHED))

    def _all_find_the_same_checkpoint(self) -> bool:
        """After a resume, each node may have a copy of the whole checkpoint, and replace only its own part of that."""
        with self.consensus.all_or_none():
            first = min(files.model_files(self.staging.tag_folder), default=None)
            fingerprint = None if first is None else checksums.fingerprint(first)
        return self.consensus.is_same_everywhere(fingerprint[-1] if fingerprint else -1)

    def _check_no_file_is_lost(self) -> None:
        staging = self.staging
        if not staging.is_owned or (self._has_one_destination and not self._has_swap_files):
            return
        new = staging.files_on_this_disk()
        if len(set(new)) < len(new):
            raise Zero3CkptError(
                "Several ranks would save their NVMe files under one name. Upgrade DeepSpeed to 0.18 or newer, and "
                "set use_node_local_storage only if each node has a disk of its own."
            )
        old = {Path(path.name) for path in files.model_files(staging.tag_folder)}
        if not (self._has_one_destination or self._replaces_every_copy or old.issubset(new)):
            raise Zero3CkptError(
                f"The ranks save to different places, so only a part of {staging.tag_folder} would be replaced. Call "
                "engine.save_checkpoint on every rank, with the same folder and tag."
            )

    def _write_file(self, save: Callable[..., None], state_dict: Any, path: str) -> None:
        self.paths.append(Path(path))
        files.drop_from_page_cache(self.staging.tag_folder / Path(path).name)
        self._unless_failed(lambda: save(record.added_to(state_dict, self._engine, self.staging.save_id), path))

    def _copy_swap_files(self, copy: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Another thread may be copying something of its own."""
        if threading.current_thread() is not self._thread:
            return copy(*args, **kwargs)
        return self._unless_failed(lambda: copy(*args, **kwargs))

    def _unless_failed(self, write: Callable[..., Any], *args: Any) -> None:
        """Keeps an error for later, since a rank that raised now would leave the others in DeepSpeed's barrier."""
        try:
            if self._error is None:
                write(*args)
        except Exception as error:
            self._error = error
