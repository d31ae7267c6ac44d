"""Reads and checks a saved report."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from zero3_ckpt._errors import Zero3CkptError

FORMAT, FORMAT_VERSION = "zero3_ckpt.report", 1
MOST_BYTES = 32 * 2**20
Figure = Annotated[int, Field(ge=0, le=2**63)]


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


def check(path: Path, name: str, value: Any, expected: Any) -> None:
    try:
        TypeAdapter(expected).validate_python(value, strict=True)
    except ValidationError:
        raise Zero3CkptError(f"{path} is a damaged report: {name!r} holds {value!r:.40}. Save it again.") from None
