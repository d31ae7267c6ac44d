"""Makes DeepSpeed ZeRO-3 correct and frugal for models that call a block more than once.

`import zero3_ckpt.patch` turns it on. Importing this package alone changes nothing.
"""

from zero3_ckpt._errors import LateImportWarning, Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._install import install, is_installed, uninstall

__version__ = "0.1.0"

__all__ = [
    "LateImportWarning",
    "Zero3CkptError",
    "Zero3CkptWarning",
    "__version__",
    "install",
    "is_installed",
    "uninstall",
]
