"""Finds bytes that have changed. `torch.save` writes a zip archive with checksums, which `torch.load` ignores."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import IO

from zero3_ckpt._checkpoints import files

_CHUNK_BYTES = 2**20
_FINGERPRINT_BYTES = 2**16


def check_archive(path: Path) -> None:
    """Reads the whole file. torch's older format has no checksums, and passes."""
    with files.reading(path):
        if not files.is_archive(path):
            return
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.CRC:  # After `set_crc32_options(False)`, torch writes zeros.
                    with archive.open(member) as stream:
                        while stream.read(_CHUNK_BYTES):
                            pass  # zipfile compares the checksum at the member's end.


def check_none_is_cut_off(paths: list[Path]) -> None:
    """An archive ends with its table of contents, and a writer may not notice that the disk filled up just there."""
    for path in paths:
        if not path.stat().st_size or (files.is_archive(path) and not zipfile.is_zipfile(path)):
            raise OSError(f"{path.name} was written only in part")


def fingerprint(path: Path, size: int | None = None) -> list[int] | None:
    """Tells versions of a file apart by its size and its end, where an archive has its checksums.

    With `size`, it is that of a copy which has got only so far. It is None if there is no such file.
    """
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END) if size is None else size
            start = file.seek(max(0, size - _FINGERPRINT_BYTES))
            return [size, zlib.crc32(file.read(size - start))]
    except FileNotFoundError:
        return None


def of_swap_files(folder: Path) -> dict[str, int]:
    """NVMe's files are bare numbers. DeepSpeed copies all but the gradients into a checkpoint."""
    found = {}
    for path in folder.glob("*.swp"):
        if "gradient" not in path.name:
            with path.open("rb") as stream:
                found[path.name] = _crc32(stream)
    return found


def check_swap_files(folder: Path, expected: dict[str, int]) -> None:
    for name, checksum in expected.items():
        with files.reading(folder / name), (folder / name).open("rb") as stream:
            found = _crc32(stream)
        if found != checksum:
            raise files.damaged_file(folder / name, "its checksum is not the one that the save noted")


def _crc32(stream: IO[bytes]) -> int:
    checksum = 0
    while chunk := stream.read(_CHUNK_BYTES):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
