"""Copies slices of saved tensors into memory, one file at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zero3_ckpt._checkpoints import files

# The pages that have been read count towards a process's memory until it unmaps the file.
_BYTES_PER_MAPPING = 32 * 2**20


class Slice(NamedTuple):
    """A run of elements to copy. `keys` lead from what the file holds to the saved tensor."""

    path: Path
    keys: tuple[str | int, ...]
    start: int
    destination: Tensor


@torch.no_grad()
def read(slices: Iterable[Slice], open_file: Callable[[Path], Any]) -> None:
    by_file = defaultdict(list)
    for wanted in slices:
        by_file[wanted.path].append(wanted)
    for path, wanted_here in by_file.items():
        contents = None
        mapped_bytes = 0
        for wanted in wanted_here:
            if contents is None:
                contents = open_file(path)
            _copy(contents, wanted)
            mapped_bytes += wanted.destination.nbytes
            if mapped_bytes >= _BYTES_PER_MAPPING:
                contents = None
                mapped_bytes = 0


def _copy(contents: Any, wanted: Slice) -> None:
    label = ".".join(map(str, wanted.keys)) or "its tensor"
    try:
        for key in wanted.keys:
            contents = contents[key]
    except LookupError:
        raise files.foreign_file(wanted.path, f"it lacks {label}") from None
    end = wanted.start + wanted.destination.numel()
    if contents.numel() < end:
        raise files.foreign_file(wanted.path, f"{label} has only {contents.numel():,} elements")
    if contents.is_floating_point() != wanted.destination.is_floating_point():
        raise files.foreign_file(wanted.path, f"{label} is {contents.dtype}, not {wanted.destination.dtype}")
    wanted.destination.copy_(contents.reshape(-1)[wanted.start : end])
