"""Writes a file so that a failed or killed write leaves the earlier one whole."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    target = Path(os.path.realpath(path))  # A symbolic link stays a link.
    draft = target.parent / f".{target.name}.{os.getpid()}"
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
