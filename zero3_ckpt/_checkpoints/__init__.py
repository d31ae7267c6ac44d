"""Makes a save all or nothing, and lets a load take any whole checkpoint. Start with `save.py` and `load.py`."""

from contextlib import ExitStack
from functools import partial

from zero3_ckpt._checkpoints.load import load_checkpoint
from zero3_ckpt._checkpoints.save import Saver
from zero3_ckpt._compat import engines
from zero3_ckpt._patching.patches import patch


def attach(undo: ExitStack, engine: engines.Engine) -> None:
    """Call this before anything else wraps `load_checkpoint`, since it may do that method's job without calling it."""
    saver = Saver(engine)
    patch(undo, engine, "engine.save_checkpoint", saver.save)
    patch(undo, engine, "engine.load_checkpoint", partial(load_checkpoint, engine))
    patch(undo, engine, "engine.load_checkpoint", saver.after_the_last_save)
