"""Lets `engine.load_checkpoint` take a checkpoint that was saved on any number of ranks. Start with `load.py`."""

from contextlib import ExitStack
from functools import partial

from zero3_ckpt._checkpoints.load import load_checkpoint
from zero3_ckpt._compat import engines
from zero3_ckpt._patching.patches import patch


def attach(undo: ExitStack, engine: engines.Engine) -> None:
    """Call this before anything else wraps `load_checkpoint`, since it may do that method's job without calling it."""
    patch(undo, engine, "engine.load_checkpoint", partial(load_checkpoint, engine))
