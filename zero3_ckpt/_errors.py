"""The package's errors and warnings."""

from collections.abc import Sequence

UNEVEN_RANKS_REMEDY = (
    "If ranks are meant to call different modules, set ZERO3_CKPT_UNEVEN_RANKS=1 on all of them, or start the job "
    "with `zero3-ckpt run --uneven-ranks`."
)


class Zero3CkptError(RuntimeError):
    """A setup or an input that the package refuses. The message names the remedy."""


class RankMismatchError(Zero3CkptError):
    """Ranks gathered or reduced different things, or were about to. No weight has changed since they agreed."""


class Zero3CkptWarning(UserWarning):
    """Training goes on, but not as the user may expect."""


class LateImportWarning(Zero3CkptWarning):
    """An engine was created before the patch was imported, and stays stock."""


def abbreviate(items: Sequence[object], most: int = 3) -> str:
    """Lists the items for a message, as in "a, b, c and 2 more"."""
    shown = ", ".join(map(str, items[:most]))
    return f"{shown} and {len(items) - most} more" if len(items) > most else shown
