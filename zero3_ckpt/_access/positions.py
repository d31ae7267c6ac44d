"""Computes tables of positions in float32 under `zero.Init`, and rounds only the results.

`zero.Init` casts what `torch.arange` returns to the model's dtype, and bfloat16 cannot count past 256. Leaving it in
float32 would change the dtype of buffers, on which a model may rely. So the tensor is cast as on stock, but keeps its
float32 values. Each operation on it runs on those too, and its result takes their rounded values.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat import subclasses
from zero3_ckpt._compat.subclasses import map_instances

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_rounded: weakref.WeakValueDictionary[int, "Rounded"] = weakref.WeakValueDictionary()


class Rounded(Tensor):
    """A 16-bit tensor that was computed from `torch.arange`. It becomes an ordinary one when `zero.Init` ends."""

    exact: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclasses.without_subclass_functions():
            result = function(*args, **kwargs)
            if getattr(function, "__name__", "") == "__set__" and isinstance(args[0], Rounded):
                forget(args[0])
            is_item_assignment = function is Tensor.__setitem__ and isinstance(args[0], Rounded)
            if is_item_assignment or (isinstance(result, Tensor) and not result.requires_grad):
                exact_args, exact_kwargs = map_instances(Tensor, _exact, (args, kwargs))
                with torch.random.fork_rng(devices=[]):
                    exact = function(*exact_args, **exact_kwargs)
                if not is_item_assignment and exact.shape == result.shape:
                    _take_values(result, exact, args)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return forget(self.clone())


def rounded(tensor: Tensor, exact: Tensor) -> Tensor:
    if tensor.dtype in _SIXTEEN_BITS and exact.dtype not in _SIXTEEN_BITS and type(tensor) is Tensor:
        tensor.__class__ = Rounded
        assert isinstance(tensor, Rounded)
        tensor.exact = exact
        _rounded[id(tensor)] = tensor
    return tensor


def forget(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Rounded):
        del tensor.exact
        tensor.__class__ = Tensor  # type: ignore[assignment]
    return tensor


def forget_all() -> None:
    while _rounded:
        forget(_rounded.popitem()[1])


def _exact(tensor: Tensor) -> Tensor:
    """Other tensors are copied, so that an operation in place does not change them twice."""
    if isinstance(tensor, Rounded):
        return tensor.exact
    return tensor.detach().to(torch.float32 if tensor.dtype in _SIXTEEN_BITS else tensor.dtype, copy=True)


def _take_values(result: Tensor, exact: Tensor, args: Any) -> None:
    is_other_argument = not isinstance(result, Rounded) and any(result is argument for argument in args)
    if not is_other_argument:
        if not result._is_view() or isinstance(result, Rounded) and result.is_contiguous():
            result.copy_(exact)
        rounded(result, exact)
