"""Sizes in bytes, as people read and type them."""

import re

from zero3_ckpt._errors import Zero3CkptError, abbreviate


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def parse_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    refusal = Zero3CkptError(f"{text!r} is not a size. Write it as in 2GiB, 1.5 GB, 500M or 1048576.")
    # pydantic ignores what follows a match, and would read "1,5 GB" as one byte.
    if not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", text):
        raise refusal
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except (ValidationError, OverflowError):
        raise refusal from None


def largest(modules: dict[str, int]) -> str:
    names = sorted(modules, key=lambda name: (-modules[name], name))
    return abbreviate(names)
