"""Watches an optimizer's step for signs that it needs whole tensors.

Comparing results cannot show that alone. A projection may apply only to some gradients, and factoring only to tensors
that are larger than a trial's. But the step then has to compute something over many elements, or ask for a shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from zero3_ckpt._compat import subclasses

# `numel` is not among them, since kernels need it and it says nothing of rows and columns.
_SHAPE_QUERIES = (
    Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.size, Tensor.dim, Tensor.ndimension, Tensor.__len__,  # type: ignore[attr-defined]
)  # fmt: skip
# torch does not tag these as pointwise.
_ELEMENTWISE = (
    "abs_",
    "copy_",
    "clone",
    "_to_copy",
    "zero_",
    "fill_",
    "masked_fill",
    "masked_fill_",
    "index_put_",
    "resize_as_",
)
_FOREACH_REDUCTIONS = ("_foreach_norm", "_foreach_max", "_foreach_powsum")


@contextmanager
def noting_whole_uses(found: list[str]) -> Iterator[None]:
    """Appends the name of each function that treats a tensor as more than its single elements."""
    with _ShapeQueries(found), _Operators(found):
        yield


class _ShapeQueries(TorchFunctionMode):
    """These never reach the dispatcher. It also keeps the trial from the real weights."""

    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(value, "ds_id") for value in _pytree.tree_leaves(args)):
            raise RuntimeError("it reaches the model's own parameters")  # Through a global, say.
        if function in _SHAPE_QUERIES and _has_many_elements(args):
            self._found.append("shape")
        return function(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    """A library's own kernel says nothing of itself, so only its results can be judged."""

    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "aten" and not _is_elementwise(operator) and _has_many_elements(args):
            self._found.append(subclasses.name_of(operator))
        return operator(*args, **(kwargs or {}))


def _is_elementwise(operator: Any) -> bool:
    name = subclasses.name_of(operator)
    if name.startswith(("_foreach_", "_fused_")):
        return name not in _FOREACH_REDUCTIONS
    return torch.Tag.pointwise in operator.tags or operator.is_view or name in _ELEMENTWISE or name.endswith("_like")


def _has_many_elements(args: Any) -> bool:
    return any(isinstance(value, Tensor) and value.numel() > 1 for value in _pytree.tree_leaves(args))
