"""Reads and validates a saved report."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, create_model

from zero3_ckpt._errors import Zero3CkptError

FORMAT = "zero3_ckpt.report"
FORMAT_VERSION = 1
MOST_BYTES = 32 * 2**20
Figure = Annotated[int, Field(ge=0, le=2**63)]
_REMEDY = "Give a file written by Report.save or by `zero3-ckpt run --watch`."


class _Header(BaseModel, protected_namespaces=()):
    """The keys that mark a file as a report. `read` adds the report's own fields to them."""

    format: Literal["zero3_ckpt.report"]
    format_version: Annotated[int, Field(ge=1, le=FORMAT_VERSION)]


def read(path: Path, types: dict[str, Any], required: Collection[str]) -> dict[str, Any]:
    """Returns those of the fields in `types` that the file has."""
    fields: dict[str, Any] = {name: (kind, ... if name in required else None) for name, kind in types.items()}
    schema = create_model("SavedReport", __base__=_Header, **fields)
    try:
        saved = schema.model_validate(_read_json(path), strict=True)
    except ValidationError as error:
        raise Zero3CkptError(f"{path} {_describe_first_problem(error)}") from None
    return saved.model_dump(include=set(types), exclude_unset=True)


def _read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Zero3CkptError(f"{path} cannot be read: {error.strerror}. {_REMEDY}") from None
    if len(content) > MOST_BYTES:
        raise Zero3CkptError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, the limit for a report. {_REMEDY}")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Zero3CkptError(f"{path} is empty, cut-off or not JSON ({error}). {_REMEDY}") from None


def _describe_first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    field = ".".join(str(key) for key in problem["loc"])
    if field in ("", "format"):
        return f"is JSON, but not a zero3_ckpt report. {_REMEDY}"
    if problem["type"] == "missing":
        return f"is a damaged report: {field!r} is missing. Save it again."
    value = f"{problem['input']!r:.40}"
    if field == "format_version" and problem["type"] == "less_than_equal":
        return f"has the newer format version {value}, and this release reads {FORMAT_VERSION}. Upgrade zero3_ckpt."
    return f"is a damaged report: {field!r:.80} holds {value}. {problem['msg']}. Save it again."
