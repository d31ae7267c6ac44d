"""Keeps a model from holding a weight through all of its blocks because it reads that weight after them.

[Note: tails]
A fused loss reads `lm_head.weight` in the root's forward, after the last block. On stock, that weight belongs to the
root from then on. Here the rest of the reader's call becomes a call of its own, its *tail*, which holds the weight.
In later calls the tail begins when the same child has returned, whether or not the weight is read again. So a
reference that the reader has kept still works, and ranks need not agree on the read.
"""

from collections.abc import Collection

import torch
from torch import nn

from zero3_ckpt._core.calls.records import Call
from zero3_ckpt._core.calls.regions import Regions
from zero3_ckpt._core.param import ShardedParam


class Tails:
    """Remembers which weights each large module reads after which child, for `ForwardCalls`."""

    def __init__(self, regions: Regions, large_modules: Collection[nn.Module]) -> None:
        self._regions = regions
        # For each module that may have a tail, the weights that it reads after each of its children.
        self._reads: dict[nn.Module | None, dict[nn.Module, dict[ShardedParam, None]]] = {m: {} for m in large_modules}

    def child_returned(self, caller: Call, child: Call) -> Collection[ShardedParam]:
        """Returns the weights that the caller is known to read next."""
        assert child.module is not None and child.end is not None
        if caller.parts or not (child.weights or child.last_child):
            return ()
        caller.last_child = child.module
        if caller.module not in self._reads:
            return ()
        # Backward may run a checkpoint's or an autograd function's code again, so a tail must not start inside one.
        if torch.is_grad_enabled():
            if not self._regions.is_inside():
                caller.tail_start = child.end
        elif child.end > caller.start and not self._regions.is_inside_any_kind():
            # The caller has a graph, and another rank may have run this child with gradients.
            caller.tail_start = child.end
        return self._reads[caller.module].get(child.module, ())

    def note_read(self, reader: Call, weight: ShardedParam) -> bool:
        """Returns False if the weight has to be held for the reader's whole call."""
        if reader.module not in self._reads or reader.last_child is None:
            return False
        self._reads[reader.module].setdefault(reader.last_child, {})[weight] = None
        return True
