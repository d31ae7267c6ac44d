"""The only global changes: a wrapper on the engine's constructor, and the DataParallel refusal.

torch and DeepSpeed are imported late, so that `import zero3_ckpt` has no side effects.
"""

import functools
import warnings
from contextlib import ExitStack
from typing import Any

from zero3_ckpt._errors import LateImportWarning

_undo: ExitStack | None = None


def is_installed() -> bool:
    """Whether ZeRO-3 engines created from now on are patched."""
    return _undo is not None


def install() -> None:
    """Patches every ZeRO-3 engine created from now on. A second call does nothing."""
    global _undo
    if _undo is not None:
        return
    from zero3_ckpt._internals import support

    support.check()

    from deepspeed import DeepSpeedEngine
    from torch.nn.modules.module import register_module_module_registration_hook

    from zero3_ckpt import _engine, _refusals, _switches
    from zero3_ckpt._internals import zero

    if late := zero.stock_models():
        warnings.warn(
            f"A ZeRO-3 engine already exists (for {type(late[0]).__name__}) and stays wholly stock. "
            "Move `import zero3_ckpt.patch` up, above deepspeed.initialize.",
            LateImportWarning,
            stacklevel=2,
        )
    undo = ExitStack()
    original = DeepSpeedEngine.__init__

    @functools.wraps(original)
    def construct(engine: Any, *args: Any, **kwargs: Any) -> None:
        if _undo is not undo:  # uninstalled from beneath another library's wrapper
            return original(engine, *args, **kwargs)
        eager_reduce = _switches.is_on("ZERO3_CKPT_EAGER_REDUCE")
        original(engine, *args, **kwargs)
        return _engine.attach(engine, eager_reduce)

    def restore() -> None:
        if DeepSpeedEngine.__init__ is construct:
            DeepSpeedEngine.__init__ = original

    DeepSpeedEngine.__init__ = construct
    undo.callback(restore)
    undo.callback(register_module_module_registration_hook(_refusals.on_submodule_added).remove)
    _undo = undo


def uninstall() -> None:
    """Makes engines created from now on stock. Live engines stay patched and go on working."""
    global _undo
    undo, _undo = _undo, None
    if undo is not None:
        undo.close()
