"""Knows which files make up a ZeRO-3 checkpoint, and opens them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from zero3_ckpt._errors import Zero3CkptError

LATEST = "latest"
_ANY_FILE = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_(model|optim)_states\.pt")
_MODEL_FILE = re.compile(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_model_states\.pt")
_SWAP_FILES = "offloaded_tensors"
_ZIP_SIGNATURE = b"PK\x03\x04"
_REMEDY = "Copy the checkpoint again, or load an earlier one."


def read_tag(path: Path) -> str | None:
    """The tag that a `latest` file names, or None if there is no such file."""
    if not path.is_file():
        return None
    return path.read_text(encoding="utf-8-sig").strip()


def model_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.pt") if _MODEL_FILE.fullmatch(path.name)]


def swap_files(folder: Path) -> list[Path]:
    return list(folder.glob(f"{_SWAP_FILES}/**/*.swp"))


def remove_checkpoint(folder: Path) -> None:
    """Deletes the files of a ZeRO-3 checkpoint. Whatever else the program has put under the tag stays."""
    rank_files = [path for path in folder.glob("*.pt") if _ANY_FILE.fullmatch(path.name)]
    if any(folder.glob("mp_rank_*_model_states.pt")):  # An engine of another stage names its optimizer's files alike.
        rank_files = model_files(folder)
    for path in rank_files + swap_files(folder):
        path.unlink(missing_ok=True)
    for path in [*folder.glob(f"{_SWAP_FILES}/rank[0-9]*"), folder / _SWAP_FILES]:
        with suppress(OSError):  # It is not there, or not empty.
            path.rmdir()


def drop_from_page_cache(path: Path) -> None:
    """Lets a new file have the memory of the one that it will replace, as it would if it overwrote that."""
    with suppress(OSError, AttributeError), path.open("rb") as file:  # There may be none, or no such call.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def open_file(path: Path) -> Any:
    """Maps a file of `torch.save` into memory, so that only the elements which are used get read.

    A later save may overwrite the file, so whatever outlives the load has to be copied out of the result.
    """
    with reading(path):
        return torch.load(path, map_location="cpu", mmap=is_archive(path), weights_only=False)


def is_archive(path: Path) -> bool:
    """With `checkpoint_serialization` off, DeepSpeed writes torch's older format, which cannot be mapped."""
    with path.open("rb") as file:
        return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blames the file for any error in the body."""
    if not path.is_file():
        raise missing_file(path)
    try:
        yield
    except Exception as error:
        raise damaged_file(path, f"{type(error).__name__}: {error}") from error


def open_model_file(path: Path) -> dict[str, Any]:
    states = open_file(path)
    if not isinstance(states, dict) or "dp_world_size" not in states:
        raise foreign_file(path, "it holds no model states of DeepSpeed's")
    return states


def open_optimizer_file(path: Path) -> dict[str, Any]:
    """It has the saved job's config, and the ZeRO optimizer's state dict, inside which is the torch optimizer's."""
    contents = open_file(path)
    if not isinstance(contents, dict) or "fp32_flat_groups" not in contents.get("optimizer_state_dict", {}):
        raise foreign_file(path, "it holds no states of a ZeRO-3 optimizer")
    return contents


def rank_of(path: Path) -> int:
    return int(re.findall(r"zero_pp_rank_(\d+)", path.name)[0])


def missing_file(path: Path) -> Zero3CkptError:
    return Zero3CkptError(
        f"{path} is missing. If each node saved to its own disk, put the files of all nodes into one folder that "
        f"every rank can read. Otherwise the checkpoint is incomplete. {_REMEDY}"
    )


def damaged_file(path: Path, cause: str) -> Zero3CkptError:
    return Zero3CkptError(f"{path} is cut off, damaged or unreadable ({cause}). {_REMEDY}")


def foreign_file(path: Path, cause: str) -> Zero3CkptError:
    return Zero3CkptError(f"{path} does not belong with the checkpoint's other files: {cause}. {_REMEDY}")


class Folder:
    """The folder of one tag. It knows the names of each saved rank's files, and a load asks it for their paths."""

    def __init__(self, path: Path, tensor_parallel_rank: int | None, prefers_bf16: bool) -> None:
        """`tensor_parallel_rank` is None unless the engine holds only a part of the model."""
        if not path.is_dir():
            raise Zero3CkptError(f"There is no checkpoint at {path}. Check the folder, and the tag or `latest` file.")
        self.path = path
        self._tensor_parallel_rank = tensor_parallel_rank
        self._prefixes = ["bf16_", ""] if prefers_bf16 else ["", "bf16_"]
        self._names = {entry.name for entry in path.iterdir()}
        # Sequence parallelism also numbers its files by `mp_rank`, but it writes only one for each rank.
        self._mp_ranks: dict[int, list[int]] = defaultdict(list)
        for name in self._names:
            if match := _MODEL_FILE.fullmatch(name):
                self._mp_ranks[int(match[1])].append(int(match[2]))

    @property
    def has_universal_files(self) -> bool:
        return "zero" in self._names

    @property
    def has_optimizer_files(self) -> bool:
        return any(name.endswith("_optim_states.pt") for name in self._names)

    @property
    def is_stage_3(self) -> bool:
        return bool(self._mp_ranks)

    @property
    def is_tensor_parallel(self) -> bool:
        return any(len(found) > 1 for found in self._mp_ranks.values())

    @property
    def has_swap_files(self) -> bool:
        return _SWAP_FILES in self._names

    @property
    def saved_ranks(self) -> list[int]:
        """Those that have a model file. The first is the newest, as stock leaves the files of more ranks behind."""
        return sorted(self._mp_ranks)

    def model_file(self, rank: int) -> Path:
        return self.path / f"{self._stem(rank)}_model_states.pt"

    def optimizer_file(self, rank: int) -> Path:
        names = [f"{prefix}{self._stem(rank)}_optim_states.pt" for prefix in self._prefixes]
        return self.path / next((name for name in names if name in self._names), names[0])

    def swap_folder(self, rank: int) -> Path:
        """Where a rank's tensors are, if it kept them on NVMe. Older releases of DeepSpeed make no folder for each."""
        folder = self.path / _SWAP_FILES
        return folder if any(folder.glob("*.swp")) else folder / f"rank{rank:02d}"

    def universal_file(self, *parts: str) -> Path:
        return self.path.joinpath("zero", *parts)

    def _stem(self, rank: int) -> str:
        mp_rank = self._tensor_parallel_rank
        if mp_rank is None:
            mp_rank = min(self._mp_ranks.get(rank, [0]))
        return f"zero_pp_rank_{rank}_mp_rank_{mp_rank:02d}"
