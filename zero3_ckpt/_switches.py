"""Environment variables that turn something on or off."""

import os
from dataclasses import dataclass

from zero3_ckpt._errors import Zero3CkptError

AUTO, UNEVEN_RANKS = "ZERO3_CKPT_AUTO", "ZERO3_CKPT_UNEVEN_RANKS"


def is_on(variable: str, default: bool = True) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if not value:
        return default
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise Zero3CkptError(f"{variable}={os.environ[variable]!r} is neither on nor off. Set it to 1 or 0, or unset it.")


@dataclass(frozen=True)
class Options:
    """What the variables said when an engine was created."""

    eager_reduce: bool
    uneven_ranks: bool

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(is_on("ZERO3_CKPT_EAGER_REDUCE"), is_on(UNEVEN_RANKS, default=False))
