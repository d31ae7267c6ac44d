"""The hidden folder in which a save is written before it takes the place of the old checkpoint.

[Note: staging]
Each rank writes into a *part* of its own, and later moves its own files. So nothing depends on which ranks share a
disk. On each disk, the rank that made the staging folder *owns* it, and does what has to be done only once there.

    .zero3_ckpt-unfinished-<save id>-<hash of the tag>/
        plan.json       The fields of `Plan`.
        lock            Held by the owner, so that another job can tell a running save from a killed one.
        0/, 1/ ...      The parts. Each is laid out as DeepSpeed lays out a `save_dir`.
        0.json ...      A fingerprint of each old file that the part replaces, by its path under the tag.
        whole           Every rank has written all its files. From here on, the new checkpoint counts.
        moving          The old files are gone, so those under the tag are new.

An asynchronous save is still running when the program deletes its oldest checkpoints, and a folder beside them would
count as one. So its staging folder is in the tag's folder, and has a name that ends in `.inside`.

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
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from zero3_ckpt._checkpoints import checksums, files
from zero3_ckpt._checkpoints.consensus import Consensus

PREFIX = ".zero3_ckpt-unfinished"
INSIDE = ".inside"
PLAN = "plan.json"
WHOLE = "whole"
MOVING = "moving"


class Plan(NamedTuple):
    """What a later job has to know to finish the save, or to clear it."""

    tag: str
    sets_latest: bool
    previous_latest: str | None = None
    makes_tag_folder: bool = False


def path_hash(path: str | Path) -> int:
    return zlib.crc32(os.fsencode(os.path.normpath(path)))


class Staging:
    """A staging folder, and the steps that publish the parts in this rank's charge. See [Note: staging]."""

    def __init__(self, path: Path, plan: Plan, parts: list[Path]) -> None:
        self.path = path
        self.is_inside = path.suffix == INSIDE
        self.save_dir = path.parent.parent if self.is_inside else path.parent
        self.plan = plan
        self.parts = parts
        self.is_owned = False
        self._lock = filelock.FileLock(path / "lock", timeout=0, thread_local=False)

    @property
    def save_id(self) -> int:
        return int(self.path.name.split("-")[-2], 16)

    @property
    def staged_tag(self) -> str:
        """A tag may be any path. This is one plain name, which cannot lead out of a part."""
        return re.sub(r"[/\\]|^\.*$", "_", self.plan.tag)

    @property
    def tag_folder(self) -> Path:
        return self.save_dir / self.plan.tag

    @property
    def sets_latest(self) -> bool:
        return self.plan.sets_latest

    def staged_files(self, part: Path) -> Iterator[tuple[Path, Path]]:
        """Each file of the checkpoint that is still in the part, with its path under the tag."""
        folder = part / self.staged_tag
        for parent, _, names in os.walk(folder):  # Unlike `rglob`, this lets another job remove what it is listing.
            for name in sorted(names):
                yield Path(parent, name), Path(parent, name).relative_to(folder)

    def try_to_lock(self) -> bool:
        """This also fails on a file system that has no locks."""
        try:
            self._lock.acquire()
        except (OSError, NotImplementedError):
            return False
        return True

    def unlock(self) -> None:
        self._lock.release()

    def discard(self) -> None:
        """Call this only for a save that is not to be published."""
        self.remove()
        if self.is_owned and self.plan.makes_tag_folder:
            with suppress(OSError):  # It is not empty, or was never made.
                self.tag_folder.rmdir()

    # The steps of `publish`, in their order

    def mark_whole(self) -> None:
        if self.is_owned:
            (self.path / WHOLE).touch()

    def remove_predecessors(self) -> None:
        """The next step would do this too, but large files take long to delete, so each rank helps."""
        for path in self._replaced_files():
            path.unlink(missing_ok=True)

    def remove_old_checkpoint(self) -> None:
        if self.is_owned and self._replaced_files():
            files.remove_checkpoint(self.tag_folder)

    def mark_moving(self) -> None:
        if self.is_owned:
            (self.path / MOVING).touch()

    def move_files(self) -> None:
        for part in self.parts:
            for source in sorted(part.rglob("*")):  # A folder comes before what it holds.
                first, *rest = source.relative_to(part).parts
                top = self.tag_folder if first == self.staged_tag else self.save_dir / first
                if source.is_dir():
                    top.joinpath(*rest).mkdir(parents=True, exist_ok=True)
                else:
                    _move(source, top.joinpath(*rest))

    def write_latest(self) -> None:
        if self.is_owned and self.sets_latest:
            staged = self.path / files.LATEST
            staged.write_text(self.plan.tag)
            _flush(staged)
            _move(staged, self.save_dir / files.LATEST)

    def remove(self) -> None:
        """What cannot be removed now does no harm, and the next save tries again."""
        if self.is_owned:
            with suppress(OSError):
                (self.path / WHOLE).unlink()  # Otherwise another job that gets the lock would try to publish it.
            self.unlock()
            shutil.rmtree(self.path, ignore_errors=True)

    def _replaced_files(self) -> list[Path]:
        """The paths that the new files will take, for as long as those are the old checkpoint's."""
        if (self.path / MOVING).exists():
            return []
        return [self.tag_folder / relative for part in self.parts for _, relative in self.staged_files(part)]


class NewStaging(Staging):
    """That of a running save, in which this rank has one part. These steps come before `publish`."""

    def __init__(self, save_dir: Path, plan: Plan, save_id: int, rank: int, is_asynchronous: bool) -> None:
        name = f"{PREFIX}-{save_id:x}-{path_hash(plan.tag):08x}"
        is_inside = is_asynchronous and re.fullmatch(r"\w[^/\\]*", plan.tag)  # Later jobs look only one folder deep.
        path = save_dir / plan.tag / f"{name}{INSIDE}" if is_inside else save_dir / name
        self.own_part = path / str(rank)
        super().__init__(path, plan, [self.own_part])

    def create(self) -> None:
        """Every rank calls this. On each disk, the first becomes the owner."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.mkdir()
            self.is_owned = True
        if self.is_owned:
            self.try_to_lock()
        self.own_part.mkdir(exist_ok=True)

    def write_plan(self) -> None:
        if self.is_owned:
            latest = files.read_tag(self.save_dir / files.LATEST)
            makes_tag_folder = self.is_inside or not self.tag_folder.exists()
            self.plan = self.plan._replace(previous_latest=latest, makes_tag_folder=makes_tag_folder)
            (self.path / PLAN).write_text(json.dumps(self.plan._asdict()))

    def prepare_to_publish(self) -> None:
        """Errors have to show now, since a whole save that cannot be moved would stop every later one."""
        (self.path / PLAN).stat()  # This fails if someone has removed the folder while the ranks were writing.
        self.tag_folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.tag_folder, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(self.tag_folder))
        if not any(self.tag_folder.glob("*_states.pt")):
            return
        staged = dict(self.staged_files(self.own_part))
        old = {str(relative): self.tag_folder / relative for relative in staged.values()}
        fingerprints = self.own_part.with_suffix(".json")
        fingerprints.write_text(json.dumps({name: checksums.fingerprint(path) for name, path in old.items()}))
        # A machine may crash with the new files still in its memory, so the old ones must not go before they are safe.
        for path in [*staged, fingerprints, self.path / PLAN]:
            _flush(path)

    def files_on_this_disk(self) -> list[Path]:
        """The paths under the tag that the files of all parts will take."""
        parts = filter(Path.is_dir, self.path.iterdir())
        return [relative for part in parts for _, relative in self.staged_files(part)]

    def discard_own_part(self) -> None:
        """Gives the space back without waiting for other ranks."""
        self.unlock()
        shutil.rmtree(self.own_part, ignore_errors=True)


def publish(stagings: Sequence[Staging], consensus: Consensus) -> None:
    """Puts whole saves in their places. Every rank has to call this, also one that has none in its charge."""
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


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file)


def _move(source: Path, destination: Path) -> None:
    """This renames where it can. A tag's folder may be on another disk, and some object stores cannot rename."""
    shutil.move(source, destination, copy_function=shutil.copyfile)
