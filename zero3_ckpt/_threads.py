"""Keeps backward on the thread that calls it.

By default autograd runs a GPU's nodes and the CPU's at the same time. In a graph with both, timing
would then decide the order of calls, and ranks would put different parameters into one collective.
"""

from contextlib import ExitStack

import torch

from zero3_ckpt._internals import autograd


class OneThread:
    def __init__(self, undo: ExitStack) -> None:
        self._claimed = False
        undo.callback(self._restore)

    def claim(self) -> None:
        """Lasts until the engine is destroyed, since nothing announces a loss.backward()."""
        if torch.autograd.is_multithreading_enabled() and autograd.task_id() == autograd.NO_TASK:
            torch.autograd.set_multithreading_enabled(False)
            self._claimed = True

    def _restore(self) -> None:
        if self._claimed:
            torch.autograd.set_multithreading_enabled(True)
