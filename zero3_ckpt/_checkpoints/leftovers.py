"""What killed saves have left. The next save finishes or clears it, and a load only reads it. See [Note: staging]."""

import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from typing import Any

from zero3_ckpt._checkpoints import checksums, files
from zero3_ckpt._checkpoints.consensus import Consensus
from zero3_ckpt._checkpoints.staging import (
    INSIDE,
    MOVING,
    PLAN,
    PREFIX,
    WHOLE,
    NewStaging,
    Plan,
    Staging,
    path_hash,
    publish,
)

LINKED_TAG = "interrupted_save"
_NAME = re.compile(rf"{re.escape(PREFIX)}-[0-9a-f]{{1,15}}-[0-9a-f]{{8}}({re.escape(INSIDE)})?")
_TIME_TO_LOCK = 0.5  # The seconds that a running save gets between making its folder and locking it.


class Leftover(Staging):
    """The staging folder of another save. Whoever finishes it takes charge of all its parts."""

    def __init__(self, path: Path) -> None:
        fields = _read_json(path / PLAN)
        # A whole save lacks a plan only if nothing depends on it: it has been published, or it replaces nothing.
        self.has_plan = bool(fields)
        parts = [path / name for name in sorted(glob("[0-9]*/", root_dir=path))]
        super().__init__(path, Plan(**fields) if fields else Plan("", sets_latest=False), parts)

    @property
    def sets_latest(self) -> bool:
        """This is False once `latest` has changed, which a job without the patch may have done since."""
        return self.plan.sets_latest and files.read_tag(self.save_dir / files.LATEST) == self.plan.previous_latest

    def is_superseded(self) -> bool:
        """Whether the user, or a job without the patch, has since removed the tag or put other files there."""
        for part in self.parts:
            old = _read_json(part.with_suffix(".json"))
            for source, relative in self.staged_files(part):
                found = checksums.fingerprint(self.tag_folder / relative)
                if found is None or found == old.get(str(relative)):
                    continue
                size, _ = found
                if found != checksums.fingerprint(source, size):  # A move to another disk is a copy, and takes time.
                    return True
        return not self.tag_folder.is_dir()

    def checkpoint_files(self) -> dict[Path, Path]:
        """Where each file of a whole save is now, by its path under the tag."""
        staged = {relative: source for part in self.parts for source, relative in self.staged_files(part)}
        if staged and not (self.path / MOVING).exists():
            return staged
        moved = [*self.tag_folder.glob("*.pt"), *files.swap_files(self.tag_folder)]
        return {path.relative_to(self.tag_folder): path for path in moved} | staged


def clear(own: NewStaging, consensus: Consensus) -> None:
    """Finishes what killed saves had written whole, and deletes the rest, before this one needs the space."""
    with consensus.all_or_none():
        leftovers = _take_over(own) if own.is_owned else []
    if consensus.is_true_everywhere(not leftovers):
        return
    whole = _whole_among(leftovers, consensus)
    for leftover in leftovers:
        if leftover not in whole:
            leftover.discard()
    publish(whole, consensus)


def find(load_dir: Path, tag: str | None, consensus: Consensus) -> Leftover | None:
    """The whole save that a load of this tag, or of the latest, has to read. Every rank has to call this."""
    with consensus.all_or_none():
        leftovers = [Leftover(path) for path in _all_in(load_dir.absolute())]
    whole = _whole_among(leftovers, consensus)
    with consensus.all_or_none():
        wanted = files.read_tag(load_dir / files.LATEST) if tag is None else tag
    if not consensus.is_same_everywhere(path_hash(str(wanted))) and tag is None:
        # The kill may have come when only some nodes had their new `latest`.
        wanted = next((leftover.plan.tag for leftover in whole if leftover.sets_latest), wanted)
    if wanted is None:
        return None
    folder = os.path.realpath(load_dir / wanted)
    return next((leftover for leftover in whole if os.path.realpath(leftover.tag_folder) == folder), None)


@contextmanager
def linked(leftover: Leftover) -> Iterator[Path]:
    """Yields a temporary `load_dir` with links to the save's files, so that the load changes none of them."""
    with tempfile.TemporaryDirectory() as name:
        for relative, path in leftover.checkpoint_files().items():
            link = Path(name, LINKED_TAG, relative)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        Path(name, files.LATEST).write_text(LINKED_TAG)
        yield Path(name)


def _take_over(own: NewStaging) -> list[Leftover]:
    """The saves whose lock is free, which have been killed, and those of this tag, which would be replaced anyway."""
    paths = [path for path in _all_in(own.save_dir) if path != own.path]
    if not all(os.path.exists(path / PLAN) for path in paths):
        time.sleep(_TIME_TO_LOCK)  # A running save may only just have made its folder.
    leftovers = []
    for leftover in map(Leftover, paths):
        if leftover.save_id != own.save_id and (leftover.try_to_lock() or _is_for_tag(leftover.path, own.plan.tag)):
            leftover.is_owned = True
            leftovers.append(leftover)
    return leftovers


def _all_in(save_dir: Path) -> list[Path]:
    """The staging folders of all saves. Unlike `Path.glob`, `glob` lets another job remove what it is listing."""
    beside = [save_dir / name for name in glob(f"{PREFIX}-*", root_dir=save_dir) if not name.endswith(INSIDE)]
    inside = [save_dir / name for name in glob(f"*/{PREFIX}-*{INSIDE}", root_dir=save_dir)]
    inside = [path for path in inside if _is_for_tag(path, path.parent.name)]  # The others are in copies of a tag.
    return sorted(path for path in beside + inside if _NAME.fullmatch(path.name))


def _is_for_tag(path: Path, tag: str) -> bool:
    return path.name.removesuffix(INSIDE).endswith(f"-{path_hash(tag):08x}")


def _whole_among(leftovers: list[Leftover], consensus: Consensus) -> list[Leftover]:
    """A mark on any disk counts for all, since a job may have been killed before it had marked the others."""
    marked = consensus.union({leftover.save_id for leftover in leftovers if os.path.exists(leftover.path / WHOLE)})
    with consensus.all_or_none():
        whole = [leftover for leftover in leftovers if leftover.save_id in marked and leftover.has_plan]
        current = [leftover for leftover in whole if not leftover.is_superseded()]
    return current


def _read_json(path: Path) -> dict[str, Any]:
    """This is empty if the kill came before the file was complete."""
    try:
        return json.loads(path.read_text())
    except (FileNotFoundError, PermissionError, ValueError):
        return {}
