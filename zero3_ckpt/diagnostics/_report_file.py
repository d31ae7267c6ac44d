"""Reads and checks a saved report."""

import json
import typing
from pathlib import Path
from typing import Any

from zero3_ckpt._errors import Zero3CkptError

FORMAT, FORMAT_VERSION = "zero3_ckpt.report", 1
MOST_BYTES = 32 * 2**20
_LARGEST_FIGURE = 2**63


def read(path: Path) -> dict[str, Any]:
    remedy = "Give a file written by Report.save or by `zero3-ckpt run --watch`."
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise Zero3CkptError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, the limit for a report. {remedy}")
        stored = json.loads(content)
    except OSError as error:
        raise Zero3CkptError(f"{path} cannot be read: {error.strerror}. {remedy}") from None
    except UnicodeError:
        raise Zero3CkptError(f"{path} is not Unicode text. {remedy}") from None
    except (ValueError, RecursionError) as error:
        if not content.strip():
            raise Zero3CkptError(f"{path} is empty. {remedy}") from None
        if FORMAT.encode() in content:
            raise Zero3CkptError(f"{path} is a cut-off or damaged report ({error}). Copy or save it again.") from None
        raise Zero3CkptError(f"{path} is not JSON, or is cut off. {remedy}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise Zero3CkptError(f"{path} is JSON, but not a zero3_ckpt report. {remedy}")
    version = stored.get("format_version")
    if type(version) is not int or version < 1:
        raise Zero3CkptError(f"{path} is a damaged report: its format version is {version!r:.40}. Save it again.")
    if version > FORMAT_VERSION:
        raise Zero3CkptError(
            f"{path} has the newer format version {version!r:.40}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade zero3_ckpt."
        )
    return stored


def conforms(value: Any, expected: Any) -> bool:
    """Whether the value has this type, with every figure between zero and what 64 bits can hold."""
    origin, parts = typing.get_origin(expected), typing.get_args(expected)
    if origin is dict:
        return isinstance(value, dict) and all(conforms(item, parts[1]) for item in value.values())
    if origin is list:
        return isinstance(value, list) and all(conforms(item, parts[0]) for item in value)
    return type(value) in (parts or (expected,)) and (type(value) is not int or 0 <= value <= _LARGEST_FIGURE)
