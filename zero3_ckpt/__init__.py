"""Makes DeepSpeed ZeRO-3 correct and frugal for models that call a block more than once.

`import zero3_ckpt.patch` turns it on. Importing this package alone changes nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from zero3_ckpt._engine.install import install, is_installed, uninstall
from zero3_ckpt._errors import LateImportWarning, RankMismatchError, Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._whole_weights import whole_weights

if TYPE_CHECKING:
    from zero3_ckpt.diagnostics._guard import check_ranks
    from zero3_ckpt.diagnostics._report.report import Report
    from zero3_ckpt.diagnostics._watching.trainer import PeakCallback as PeakCallback
    from zero3_ckpt.diagnostics._watching.watcher import watch

__version__ = "0.6.0"

# PeakCallback is left out, because `import *` must not need transformers.
__all__ = [
    "LateImportWarning",
    "RankMismatchError",
    "Report",
    "Zero3CkptError",
    "Zero3CkptWarning",
    "__version__",
    "check_ranks",
    "install",
    "is_installed",
    "uninstall",
    "watch",
    "whole_weights",
]

_DIAGNOSTICS = {
    "PeakCallback": "_watching.trainer",
    "Report": "_report.report",
    "check_ranks": "_guard",
    "watch": "_watching.watcher",
}


def __getattr__(name: str) -> Any:
    """The diagnostics are imported on first use."""
    if name not in _DIAGNOSTICS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "Report":
        # Under ZERO3_CKPT_AUTO this installs the patch, which cannot happen while one of its modules is half imported.
        importlib.import_module("deepspeed")
    return getattr(importlib.import_module(f"{__name__}.diagnostics.{_DIAGNOSTICS[name]}"), name)
