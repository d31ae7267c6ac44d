"""The hidden folder in which a save is written before it takes the place of the old checkpoint.

[Note: staging]
Each rank writes into a *part* of its own, and later moves its own files. So nothing depends on which ranks share a
disk. On each disk, the rank that made the staging folder *owns* it, and does what has to be done only once there.

    .zero3_ckpt-unfinished-<save id>-<hash of the tag>/
        plan.json   The tag, and what `latest` held if the save is to replace it.
        lock        Held by the owner, so that another job can tell a running save from a killed one.
        whole       Every rank has written all its files. From here on, the new checkpoint counts.
        moving      The old files are gone, so those under the tag are new.
        0/, 1/ ...  The parts. Each is laid out as DeepSpeed lays out a `save_dir`.

The ranks wait for each other between the steps of `publish`. So wherever a job is killed, either no disk has the mark
`whole` and the old checkpoint is untouched, or every new file is in its part or under the tag. A load then finds the
files there, and the next save runs `publish` again. The old files all go before a new one arrives, so that a reader
who knows nothing of this may find files missing, but never a mixture.
"""

import errno
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import filelock

from zero3_ckpt._checkpoints import files
from zero3_ckpt._checkpoints.consensus import Consensus
from zero3_ckpt._errors import Zero3CkptError

_PREFIX = ".zero3_ckpt-unfinished"
_NAME = re.compile(rf"{re.escape(_PREFIX)}-[0-9a-f]{{1,16}}-[0-9a-f]{{8}}")
_PLAN = "plan.json"
_WHOLE = "whole"
_MOVING = "moving"


class Plan(NamedTuple):
    """What a later job has to know to finish the save."""

    tag: str
    sets_latest: bool
    previous_latest: str | None = None


class Staging:
    """One save's staging folder, and the parts of it that this rank is in charge of. See [Note: staging]."""

    def __init__(self, path: Path, rank: int | None = None) -> None:
        """Without a rank, this is what a killed save has left, and whoever finishes it takes all its parts."""
        self.path = path
        self._rank = rank
        self.is_owned = False
        self._lock = filelock.FileLock(path / "lock", timeout=0, thread_local=False)

    @classmethod
    def new(cls, save_dir: Path, tag: str, save_id: int, rank: int, sets_latest: bool) -> "Staging":
        staging = cls(save_dir / f"{_PREFIX}-{save_id:x}-{_hash(tag)}", rank)
        staging.plan = Plan(tag, sets_latest)
        return staging

    @classmethod
    def all_in(cls, save_dir: Path) -> list["Staging"]:
        return [cls(path) for path in sorted(save_dir.glob(f"{_PREFIX}-*")) if _NAME.fullmatch(path.name)]

    @cached_property
    def plan(self) -> Plan:
        return Plan(*json.loads((self.path / _PLAN).read_text()))

    @property
    def save_id(self) -> int:
        return int(self.path.name.split("-")[-2], 16)

    @property
    def is_marked_whole(self) -> bool:
        return (self.path / _WHOLE).exists()

    @property
    def has_plan(self) -> bool:
        """A whole save lacks one only if nothing depends on it: it has been published, or it replaces nothing."""
        path = self.path / _PLAN
        return path.exists() and path.stat().st_size > 0

    @property
    def own_part(self) -> Path:
        return self.path / str(self._rank)

    @property
    def staged_tag(self) -> str:
        """A tag may be any path. This is one plain name, which cannot lead out of a part."""
        return re.sub(r"[/\\]|^\.*$", "_", self.plan.tag)

    @property
    def tag_folder(self) -> Path:
        return self.path.parent / self.plan.tag

    @property
    def sets_latest(self) -> bool:
        """This is False once `latest` has changed, which a job without the patch may have done since."""
        return self.plan.sets_latest and files.read_tag(self.path.parent / files.LATEST) == self.plan.previous_latest

    def create(self) -> None:
        """Every rank calls this. On each disk, the first becomes the owner."""
        _check_writable(self.tag_folder)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.mkdir()
            self.is_owned = True
        if self.is_owned:
            self._try_to_lock()
        self.own_part.mkdir(exist_ok=True)

    def write_plan(self) -> None:
        if self.is_owned:
            self.plan = self.plan._replace(previous_latest=files.read_tag(self.path.parent / files.LATEST))
            (self.path / _PLAN).write_text(json.dumps(self.plan))

    def take_over(self, tag: str) -> bool:
        """Makes this rank the owner for a save under `tag`, unless another job or engine may still be writing here."""
        self.is_owned = self._try_to_lock() or self.path.name.endswith(f"-{_hash(tag)}")
        return self.is_owned

    def check_swap_files_differ(self) -> None:
        """DeepSpeed notices such a clash when a rank finds another's folder, which it never does in a part."""
        found = self.path.glob("[0-9]*/**/*.swp") if self.is_owned else ()
        names = [path.relative_to(self.path).parts[1:] for path in found]
        if len(set(names)) < len(names):
            raise Zero3CkptError(
                "Several ranks would save their NVMe files under one name. Upgrade DeepSpeed to 0.18 or newer, and "
                "set use_node_local_storage only if each node has a disk of its own."
            )

    def flush_if_it_replaces(self) -> None:
        """A machine may crash with the new files still in its memory, so the old ones must not go before that."""
        if any(self.tag_folder.glob("*_states.pt")):
            for path in filter(Path.is_file, [self.path / _PLAN, *self.own_part.rglob("*")]):
                _flush(path)

    def mark_whole(self) -> None:
        if self.is_owned:
            (self.path / _PLAN).stat()  # This fails if someone has removed the folder while the ranks were writing.
            (self.path / _WHOLE).touch()

    def remove_predecessors(self) -> None:
        """`remove_old_checkpoint` would do this too, but large files take long to delete, so each rank helps."""
        for destination in self._replacements():
            destination.unlink(missing_ok=True)

    def remove_old_checkpoint(self) -> None:
        if self.is_owned and self._replacements():
            files.remove_checkpoint(self.tag_folder)

    def mark_moving(self) -> None:
        if self.is_owned:
            (self.path / _MOVING).touch()

    def move_files(self) -> None:
        for source, destination in list(self._entries()):
            if source.is_dir():
                destination.mkdir(parents=True, exist_ok=True)
            else:
                _move(source, destination)

    def write_latest(self) -> None:
        is_running = self._rank is not None
        if self.is_owned and (self.plan.sets_latest if is_running else self.sets_latest):
            staged = self.path / files.LATEST
            staged.write_text(self.plan.tag)
            _flush(staged)
            _move(staged, self.path.parent / files.LATEST)

    def publish_alone(self) -> None:
        """For a rank that can no longer reach the others. It replaces its own files, as stock DeepSpeed does."""
        self.move_files()
        self.unlock()

    def remove(self) -> None:
        """What cannot be removed now does no harm, and the next save tries again."""
        self.unlock()
        if self.is_owned:
            shutil.rmtree(self.path, ignore_errors=True)

    def remove_own_part(self) -> None:
        """Gives the space back without waiting for other ranks. Call it only if the save cannot have become whole."""
        self.unlock()
        shutil.rmtree(self.own_part, ignore_errors=True)

    def unlock(self) -> None:
        self._lock.release()

    def checkpoint_entries(self) -> dict[Path, Path]:
        """Where each file and folder of a whole save is now, by its path under the tag."""
        staged = self._entries(only_tag=True)
        found = {destination.relative_to(self.tag_folder): source for source, destination in staged}
        if found and not (self.path / _MOVING).exists():
            return found
        moved = files.checkpoint_entries(self.tag_folder)
        return {path.relative_to(self.tag_folder): path for path in moved} | found

    def _replacements(self) -> list[Path]:
        """The paths that the new files will take, for as long as those are the old checkpoint's."""
        if (self.path / _MOVING).exists():
            return []
        return [destination for source, destination in self._entries(only_tag=True) if source.is_file()]

    def _entries(self, only_tag: bool = False) -> Iterator[tuple[Path, Path]]:
        """Each staged file and folder, with its destination. A folder comes before what it holds."""
        parts = sorted(self.path.glob("[0-9]*")) if self._rank is None else [self.own_part]
        for part in parts:
            staged_folder = part / self.staged_tag
            for source in sorted(part.rglob("*")):
                if source.is_relative_to(staged_folder):
                    yield source, self.tag_folder / source.relative_to(staged_folder)
                elif not only_tag:
                    yield source, self.path.parent / source.relative_to(part)

    def _try_to_lock(self) -> bool:
        """This also fails on a file system that has no locks."""
        try:
            self._lock.acquire()
        except (OSError, NotImplementedError):
            return False
        return True


def publish(stagings: list[Staging], consensus: Consensus) -> None:
    """Puts whole saves in their places. Every rank has to call this, also one that has none to look after."""
    steps = (
        Staging.mark_whole,
        Staging.remove_predecessors,
        Staging.remove_old_checkpoint,
        Staging.mark_moving,
        Staging.move_files,
        Staging.write_latest,
        Staging.remove,
    )
    try:
        for step in steps:
            with consensus.all_or_none():
                for staging in stagings:
                    step(staging)
    finally:
        for staging in stagings:
            staging.unlock()


def whole_among(leftovers: list[Staging], consensus: Consensus) -> list[Staging]:
    """A mark on any disk counts for all, since a job may have been killed before it had marked the others."""
    marked = consensus.union({staging.save_id for staging in leftovers if staging.is_marked_whole})
    return [staging for staging in leftovers if staging.save_id in marked and staging.has_plan]


def _hash(tag: str) -> str:
    return f"{zlib.crc32(os.fsencode(os.path.normpath(tag))):08x}"


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file)


def _move(source: Path, destination: Path) -> None:
    """This renames where it can. A tag's folder may be on another disk, and some object stores cannot rename."""
    shutil.move(source, destination, copy_function=shutil.copyfile)


def _check_writable(folder: Path) -> None:
    """A whole save that can never be moved to its place would stop every later one."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(existing))
    if not os.access(existing, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(existing))
