"""Lets a load read a save that was killed while its files were being moved. See [Note: staging]."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from zero3_ckpt._checkpoints import files
from zero3_ckpt._checkpoints.consensus import Consensus
from zero3_ckpt._checkpoints.staging import Staging, whole_among

LINKED_TAG = "interrupted_save"


def whole_saves(load_dir: Path, consensus: Consensus) -> list[Staging]:
    """Those that have not been published. Every rank has to call this."""
    return whole_among(Staging.all_in(load_dir.absolute()), consensus)


def choose(whole: list[Staging], tag: str | int | None) -> Staging | None:
    """The one under this tag. Without a tag, it is the one that `latest` names, or was about to."""
    for staging in whole:
        save_dir = staging.path.parent
        if tag is None and staging.sets_latest:
            return staging
        wanted = files.read_tag(save_dir / files.LATEST) if tag is None else str(tag)
        if wanted is not None and os.path.realpath(save_dir / wanted) == os.path.realpath(staging.tag_folder):
            return staging
    return None


@contextmanager
def linked(staging: Staging) -> Iterator[Path]:
    """Yields a temporary `load_dir` with links to the save's files, so that the load changes none of them."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, LINKED_TAG)
        folder.mkdir()
        for relative, path in sorted(staging.checkpoint_entries().items()):
            if path.is_dir():
                (folder / relative).mkdir(exist_ok=True)
            else:
                (folder / relative).symlink_to(path)
        Path(name, files.LATEST).write_text(LINKED_TAG)
        yield Path(name)
