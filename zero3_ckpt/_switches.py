"""Environment variables that turn something on or off."""

import math
import os
from dataclasses import dataclass

from zero3_ckpt._errors import Zero3CkptError

AUTO = "ZERO3_CKPT_AUTO"
UNEVEN_RANKS = "ZERO3_CKPT_UNEVEN_RANKS"
SCRIPT_STEPS = "ZERO3_CKPT_SCRIPT_STEPS"
SELF_CHECK = "ZERO3_CKPT_SELF_CHECK"
_FIRST_CHECKED_STEPS = 2  # The first step gathers on demand, and the second is the first with prefetch.


def is_on(variable: str, default: bool = True) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if not value:
        return default
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise Zero3CkptError(f"{variable}={os.environ[variable]!r} is neither on nor off. Set it to 1 or 0, or unset it.")


def first_checked_steps() -> float:
    """How many of an engine's first steps the self-check covers. This is infinite for all of them."""
    value = os.environ.get(SELF_CHECK, "").strip().lower()
    if not value:
        return _FIRST_CHECKED_STEPS
    if value == "all":
        return math.inf
    if value.isdecimal():
        return int(value)
    raise Zero3CkptError(
        f"{SELF_CHECK}={os.environ[SELF_CHECK]!r} is no number of steps. Set it to one, such as 0 for none, or to all."
    )


@dataclass(frozen=True)
class Options:
    """What the variables said when an engine was created."""

    eager_reduce: bool
    uneven_ranks: bool
    first_checked_steps: float

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(is_on("ZERO3_CKPT_EAGER_REDUCE"), is_on(UNEVEN_RANKS, default=False), first_checked_steps())
