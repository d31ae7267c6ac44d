"""Compares the inputs of a call with those of the earlier ones. See [Note: the device's memory]."""

import math
import weakref
from collections import Counter
from typing import Any

from torch import nn

from zero3_ckpt._core.calls.tensors import find_tensors

_MOST_ITEMS = 2000  # An argument may lead to a whole dataset.


class LargestInputs:
    """Remembers the most elements that each module was called with."""

    def __init__(self) -> None:
        self._largest: weakref.WeakKeyDictionary[nn.Module, Counter[object]] = weakref.WeakKeyDictionary()

    def growth(self, module: nn.Module, inputs: Any) -> float:
        """How many times larger than ever these inputs are. That is at least 1, and infinite for a new kind."""
        sizes: Counter[object] = Counter()
        for tensor in find_tensors(inputs, most_items=_MOST_ITEMS):
            sizes[tensor.dtype, tensor.dim()] += tensor.numel()  # A large image must not hide a longer text.
        largest = self._largest.get(module)
        if largest is None:
            self._largest[module] = sizes
            return math.inf
        ratios = [size / largest[kind] if largest[kind] else math.inf for kind, size in sizes.items() if size]
        largest |= sizes
        return max([1, *ratios])
