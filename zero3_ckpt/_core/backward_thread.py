"""Keeps a backward through a patched engine on the thread that calls it.

By default autograd runs a GPU's nodes and the CPU's at the same time. In a graph with both, timing would then decide
the order of calls, and ranks would put different weights into one collective. torch's switch for this belongs to
the calling thread, and nothing announces a `loss.backward()`. So an engine turns the switch off at a forward that
may be differentiated, and keeps it off until its step. Any other backward on that thread meanwhile is affected too.

[Note: autocast's cache]
Autocast keeps its casts of weights until a thread leaves its outermost block. On stock, the GPU's thread does so all
through backward. The calling thread may still be in the user's block, so the patch clears that cache itself: before a
backward, which cannot use casts that were made without gradients, after each call in it, and after a step.
"""

import threading

import torch

from zero3_ckpt._compat import torch_internals


class _Claims(threading.local):
    """The engines that want the switch off on this thread."""

    def __init__(self) -> None:
        self.engines: set[OneThread] = set()
        self.turned_off = False


_claims = _Claims()


class OneThread:
    """One engine's claims. The switch goes back on when the last engine has released its claim on that thread."""

    def __init__(self) -> None:
        self._claimed_in: dict[int, set[OneThread]] = {}

    def claim(self) -> None:
        # Autograd restores the switch after each node, so a claim from inside backward needs no release.
        if not torch_internals.in_backward():
            _claims.engines.add(self)
            self._claimed_in[threading.get_ident()] = _claims.engines
            _claims.turned_off |= torch.autograd.is_multithreading_enabled()
        torch.autograd.set_multithreading_enabled(False)

    def release(self) -> None:
        while self._claimed_in:
            self._claimed_in.popitem()[1].discard(self)
        # Leaving inference mode would undo a change made inside it, so the next release makes the change.
        if _claims.turned_off and not (
            _claims.engines or torch.is_inference_mode_enabled() or torch_internals.in_backward()
        ):
            torch.autograd.set_multithreading_enabled(True)
            _claims.turned_off = False
