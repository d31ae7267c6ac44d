"""The few ways in which torch takes a tensor's memory without any operator. A sharded weight has none to take."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import wrapt
from deepspeed.runtime.zero import partition_parameters
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from zero3_ckpt._access import guard, positions, views
from zero3_ckpt._access.views import LazyView
from zero3_ckpt._access.weight import ACCESS
from zero3_ckpt._compat import subclasses, torch_internals
from zero3_ckpt._compat.torch_internals import get_data, set_data
from zero3_ckpt._core import watched_shards
from zero3_ckpt._core.calls import edits
from zero3_ckpt._core.param import IS_SHARD, RECORD
from zero3_ckpt._core.watched_shards import WatchedShard
from zero3_ckpt._model.scope import is_deepspeed, is_signal_handler
from zero3_ckpt._patches import Shared, patch_item


def patch_data(undo: ExitStack) -> None:
    torch_internals.never_compile(_get_data)
    torch_internals.never_compile(_get_parameters_data)
    torch_internals.never_compile(_set_data)
    patch_item(undo, Tensor, "Tensor.data", property(_get_data, _set_data))
    patch_item(undo, nn.Parameter, "Parameter.data", property(_get_parameters_data, _set_data))
    patch_item(undo, nn.Parameter, "Parameter.__new__", staticmethod(_with_real_values(nn.Parameter.__new__)))


def _patch_constructors(undo: ExitStack) -> None:
    # `zero.Init` has its own function in torch while it is open, and then puts this one there.
    tensor = _Constructor(partition_parameters._orig_torch_tensor)
    patch_item(undo, partition_parameters, "partition_parameters._orig_torch_tensor", tensor)
    if torch.tensor == tensor:
        patch_item(undo, torch, "torch.tensor", tensor)
    patch_item(undo, torch, "torch.as_tensor", _Constructor(torch.as_tensor))
    patch_item(undo, torch, "torch.asarray", _Constructor(torch.asarray))
    patch_item(undo, torch, "torch.to_dlpack", _Export(torch.to_dlpack))
    patch_item(undo, torch.utils.dlpack, "dlpack.to_dlpack", torch.to_dlpack)
    torch_internals.script_as_operator(tensor, "aten::tensor")
    torch_internals.script_as_operator(torch.as_tensor, "aten::as_tensor")


# A program may look these up before it has a sharded parameter, so they are in place from `install()` on.
CONSTRUCTORS = Shared(_patch_constructors)


class _Constructor(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """Gives one of torch's functions a weight's values. It equals that function, so tables of functions find it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if subclasses.has_function_mode():  # A mode may compare what it is given with `torch.tensor` itself.
            return torch.overrides.handle_torch_function(self, (), *args, **kwargs)
        if not args and (keyword := next((name for name in ("data", "obj") if name in kwargs), None)):
            args = (kwargs.pop(keyword),)
        data = args[0] if args else None
        result = self.__wrapped__(*args, **kwargs)
        if isinstance(data, guard.Guarded) and result is not data and guard.stands_for_a_weight(data):
            return self.__wrapped__(data.clone(), *args[1:], **kwargs)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any = None) -> "_Constructor":
        return self

    __copy__ = __deepcopy__


class _Export(_Constructor):
    """The same for a function that shares its argument's memory."""

    def __call__(self, data: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(_real(data), *args, **kwargs)


def _real(tensor: Any) -> Any:
    if guard.stands_for_a_weight(tensor):
        return tensor.detach().clone()
    if isinstance(tensor, (guard.Guarded, WatchedShard)):
        return tensor.detach()
    return positions.forget(tensor)


def _get_data(tensor: Tensor) -> Tensor:
    """A write through `.data` moves no version counter. The tensor may be a shard, or a view of a gathered weight."""
    if is_dynamo_compiling() or IS_SHARD in vars(tensor):
        return tensor.detach()  # This shares the version. It is also what torch.compile makes of a plain tensor's.
    if edits.unwatched_calls:
        edits.before_data_is_taken(tensor)
    return get_data(tensor)


def _get_parameters_data(parameter: nn.Parameter) -> Tensor:
    if is_dynamo_compiling():  # It traces this for a subclass.
        return parameter.detach()
    weight = vars(parameter).get(RECORD)
    if weight is not None:
        if edits.unwatched_calls:
            edits.before_data_is_taken(parameter)
        if (loan := weight.loan) is not None and (loan.thread != threading.get_ident() or is_signal_handler()):
            return views.view_of(vars(parameter)[ACCESS])  # Only the optimizer is to see its master.
    return get_data(parameter)


def _set_data(tensor: Tensor, values: Tensor) -> None:
    if type(values) is not Tensor and not (isinstance(tensor, guard.Guarded) and guard.stands_for_a_weight(tensor)):
        values = _real(values)
    weight = vars(tensor).get(ACCESS)
    if weight is not None and weight.sharded.size == 1 and weight.is_lent() and values.numel() == 1:
        # A broadcast may have turned shape () into (1,), and the gradient has to keep the weight's own shape.
        values = values.view(weight.parameter.ds_shape)
    if weight is not None and weight.sharded.running_passes and weight.is_lent() and not is_deepspeed():
        views.part_from(weight, weight.own_data())  # Earlier views keep the old values.
    if isinstance(tensor, LazyView):
        tensor.rebind(values)
    elif IS_SHARD in vars(tensor) and not is_deepspeed():
        watched_shards.note_write(tensor)
    set_data(tensor, values)


def _with_real_values(new: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(new)
    def construct(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return new(cls, _real(data), requires_grad)

    return construct
