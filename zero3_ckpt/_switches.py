"""Environment variables that turn something on or off."""

import os

from zero3_ckpt._errors import Zero3CkptError


def is_on(variable: str) -> bool:
    """A switch is on unless it is set to off."""
    value = os.environ.get(variable, "").strip().lower()
    if value in ("", "1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise Zero3CkptError(f"{variable}={os.environ[variable]!r} is neither on nor off. Set it to 1 or 0, or unset it.")
