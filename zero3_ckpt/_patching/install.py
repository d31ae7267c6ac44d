"""Turns the patch on and off, by wrapping the engine's constructor and `zero.Init`.

torch and DeepSpeed are imported late, so that `import zero3_ckpt` has no side effects.
"""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from zero3_ckpt._errors import LateImportWarning

_undo: ExitStack | None = None
_callbacks: list[Callable[[Any], None]] = []
_unwrap = ExitStack()


def is_installed() -> bool:
    """Tells whether ZeRO-3 engines created from now on are patched.

    Returns:
        True between `install()` and `uninstall()`. It says nothing about engines that already exist.
    """
    return _undo is not None


def install() -> None:
    """Patches every ZeRO-3 engine created from now on. A second call does nothing.

    `import zero3_ckpt.patch` calls this, unless `ZERO3_CKPT=0`. Every rank has to do the same.

    Raises:
        Zero3CkptError: The installed torch or DeepSpeed cannot be patched. Nothing has been changed.

    Warns:
        LateImportWarning: A ZeRO-3 engine already exists. It stays unpatched.
        Zero3CkptWarning: torch or DeepSpeed is newer than the releases that were tested.
    """
    global _undo
    if _undo is not None:
        return
    from zero3_ckpt._patching import preflight

    preflight.check()
    if is_installed():
        return  # The check has imported DeepSpeed, which under ZERO3_CKPT_AUTO installs the patch.

    from torch.nn.modules.module import register_module_module_registration_hook

    from zero3_ckpt import _checkpoints, _optimizer
    from zero3_ckpt._access import zero_init
    from zero3_ckpt._compat import engines
    from zero3_ckpt._patching import attach

    if late := engines.stock_models():
        warnings.warn(
            f"A ZeRO-3 engine already exists (for {type(late[0]).__name__}) and stays wholly stock. "
            "Move `import zero3_ckpt.patch` up, above deepspeed.initialize.",
            LateImportWarning,
            stacklevel=2,
        )
    _undo = ExitStack()
    _undo.callback(on_new_engine(attach.attach, first=True))
    zero_init.install(_undo)
    _checkpoints.install(_undo)
    _optimizer.record_given_groups(_undo)
    _undo.enter_context(register_module_module_registration_hook(attach.refuse_data_parallel))


def uninstall() -> None:
    """Leaves engines created from now on unpatched. Those that exist stay patched and go on working."""
    global _undo
    undo = _undo
    _undo = None
    if undo is not None:
        undo.close()


def on_new_engine(callback: Callable[[Any], None], first: bool = False) -> Callable[[], None]:
    """Passes each engine to the callback once it is built. Returns the function that stops this."""

    def remove() -> None:
        _callbacks.remove(callback)
        if not _callbacks:
            _unwrap.close()

    if not _callbacks:
        _wrap_constructor()
    _callbacks.insert(0 if first else len(_callbacks), callback)
    return remove


def _wrap_constructor() -> None:
    from deepspeed import DeepSpeedEngine

    from zero3_ckpt._patching.patches import patch

    def construct(original: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        for callback in list(_callbacks):
            callback(engine)

    patch(_unwrap, DeepSpeedEngine, "DeepSpeedEngine.__init__", construct)
