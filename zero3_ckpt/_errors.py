"""The package's errors and warnings."""

UNEVEN_RANKS_REMEDY = (
    "If ranks are meant to call different modules, set ZERO3_CKPT_UNEVEN_RANKS=1 on all of them, or start the job "
    "with `zero3-ckpt run --uneven-ranks`."
)
EDIT_REMEDY = "Make the change on every rank inside `with zero3_ckpt.whole_weights():`."


class Zero3CkptError(RuntimeError):
    """A setup or an input that the package refuses. The message names the remedy."""


class RankMismatchError(Zero3CkptError):
    """Ranks gathered or reduced different things, or were about to. No weight has changed since they agreed."""


class Zero3CkptWarning(UserWarning):
    """Training goes on, but not as the user may expect."""


class LateImportWarning(Zero3CkptWarning):
    """An engine was created before the patch was imported, and stays stock."""


def ungathered_use(names: list[str]) -> Zero3CkptError:
    shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return Zero3CkptError(
        f"The loss uses {shown} where ZeRO-3 had not gathered it, as a penalty over model.parameters() does, so it "
        "saw an empty tensor. Compute that term inside `with zero3_ckpt.whole_weights():`. For an L2 penalty, the "
        "optimizer's weight_decay is cheaper."
    )
