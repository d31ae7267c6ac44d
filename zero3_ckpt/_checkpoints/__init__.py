"""Makes a save all or nothing, and lets a load take any whole checkpoint. Start with `save.py` and `load.py`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deepspeed import DeepSpeedEngine

from zero3_ckpt._checkpoints.load import load_checkpoint
from zero3_ckpt._checkpoints.saver import Saver
from zero3_ckpt._compat import engines
from zero3_ckpt._patching.patches import Shared, patch

_SAVER = "_zero3_ckpt_saver"  # The engine's attribute that holds its `Saver`.


def install(undo: ExitStack) -> None:
    """The save is wrapped on the class, and early, so that overrides and other wrappers see the final folder."""
    _WRAPPED_SAVE.share(undo)


def attach(undo: ExitStack, engine: engines.Engine) -> None:
    """Call this before anything else wraps `load_checkpoint`, since it may do that method's job without calling it."""
    install(undo)
    saver = Saver(engine)
    setattr(engine, _SAVER, saver)
    undo.callback(delattr, engine, _SAVER)

    def load(stock_load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        saver.wait()
        return load_checkpoint(engine, stock_load, *args, **kwargs)

    patch(undo, engine, "engine.load_checkpoint", load)


def _save(stock_save: Callable[..., Any], engine: engines.Engine, /, *args: Any, **kwargs: Any) -> Any:
    saver = vars(engine).get(_SAVER)
    return stock_save(*args, **kwargs) if saver is None else saver.save(stock_save, *args, **kwargs)


_WRAPPED_SAVE = Shared(lambda undo: patch(undo, DeepSpeedEngine, "DeepSpeedEngine.save_checkpoint", _save))
