"""The private parts of torch that a tensor subclass needs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

Operator = Any
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
with_all_functions = torch._C._EnableTorchFunction
has_function_mode = torch._C._is_torch_function_mode_enabled


def map_instances(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to each instance of `kind` in nested lists, tuples and dicts."""
    return _pytree.tree_map_only(kind, function, value)


def tensor_without_data(cls: type, layout: Tensor, device: torch.device) -> Any:
    make: Any = Tensor._make_wrapper_subclass
    tensor = make(cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device)
    # Code that asks for the address in C++, as `to_dlpack` does, would otherwise get null and crash the process.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def as_parameter(cls: Any, values: Tensor, requires_grad: bool) -> Any:
    """This runs no constructor, since a library's class may take other arguments."""
    return Tensor._make_subclass(cls, values, requires_grad)


def name_of(operator: Operator) -> str:
    return operator.overloadpacket.__name__


def is_composite(operator: Operator) -> bool:
    """Whether torch defines it by other operators. Its schema then says only that it may return a view."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def written_arguments(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    written = []
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written += _pytree.tree_leaves(args[index] if index < len(args) else kwargs.get(argument.name))
    return written


def wait_for_collective(result: Any) -> None:
    """Takes what one of c10d's operators has returned."""
    for item in _pytree.tree_leaves(result):
        # NCCL returns an empty handle for a blocking call, which has run on the current stream.
        if isinstance(item, torch.ScriptObject) and (work := torch.distributed.Work.unbox(item)) is not None:
            work.wait()
