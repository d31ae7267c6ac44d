"""The package's errors and warnings."""


class Zero3CkptError(RuntimeError):
    """A setup or an input that the package refuses. The message names the remedy."""


class RankMismatchError(Zero3CkptError):
    """The rank guard found ranks about to gather or reduce different things."""


class Zero3CkptWarning(UserWarning):
    """Training goes on, but not as the user may expect."""


class LateImportWarning(Zero3CkptWarning):
    """An engine was created before the patch was imported, and stays stock."""
