"""Turns the patch on and off, by wrapping the engine's constructor and `zero.Init`.

torch and DeepSpeed are imported late, so that `import zero3_ckpt` has no side effects.
"""

import warnings
from contextlib import ExitStack

from zero3_ckpt._errors import LateImportWarning

_undo: ExitStack | None = None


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
    from zero3_ckpt._engine import preflight

    preflight.check()
    if is_installed():
        return  # The check has imported DeepSpeed, which under ZERO3_CKPT_AUTO installs the patch.

    from torch.nn.modules.module import register_module_module_registration_hook

    from zero3_ckpt._access import zero_init
    from zero3_ckpt._channel import ending
    from zero3_ckpt._compat import engines
    from zero3_ckpt._engine import attach, constructors, saving
    from zero3_ckpt._frameworks import libraries
    from zero3_ckpt._optimizer.groups import record_given_groups

    if late := engines.stock_models():
        warnings.warn(
            f"A ZeRO-3 engine already exists (for {type(late[0]).__name__}) and stays wholly stock. "
            "Move `import zero3_ckpt.patch` up, above deepspeed.initialize.",
            LateImportWarning,
            stacklevel=2,
        )
    _undo = ExitStack()
    constructors.on_new_engine(_undo, attach.attach, first=True)
    zero_init.install(_undo)
    ending.install(_undo)
    saving.WRAPPED_SAVE.share(_undo)
    record_given_groups(_undo)
    libraries.watch()
    _undo.enter_context(register_module_module_registration_hook(attach.refuse_data_parallel))


def uninstall() -> None:
    """Leaves engines created from now on unpatched. Those that exist stay patched and go on working."""
    global _undo
    undo = _undo
    _undo = None
    if undo is not None:
        from zero3_ckpt._access import process
        from zero3_ckpt._engine import constructors

        if process.PATCHES.is_applied():  # A stock engine may yet be given a guarded parameter.
            constructors.WRAPPED.share(ExitStack())
        undo.close()
