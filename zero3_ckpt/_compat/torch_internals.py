"""The private parts of torch that the patch relies on. `preflight.py` checks them before this is imported."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import compress
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch._dynamo import eval_frame
from torch._dynamo import types as dynamo_types
from torch.utils.hooks import RemovableHandle

Node = Any
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
SavedTensor: Any = torch._C._autograd.SavedTensor
# AccumulateGrad nodes carry the highest sequence number, so they run as soon as they are ready.
ACCUMULATE_GRAD = 2**64 - 1
NO_GRAPH_TASK = -1

next_sequence_number: Callable[[], int] = torch.autograd._get_sequence_nr
graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
current_node: Callable[[], Node] = torch._C._current_autograd_node
# This is False under autograd.grad and backward(inputs=...), which pick the gradients that they want.
accumulates_every_gradient: Callable[[], bool] = torch.autograd._is_checkpoint_valid
is_tracing: Callable[[], bool] = torch._C._is_tracing
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active

# These are the two halves of `Tensor.data`, without the checks that `_access/` adds.
get_data: Callable[[Tensor], Tensor] = vars(torch._C.TensorBase)["data"].__get__
set_data: Callable[[Tensor, Tensor], None] = vars(torch._C.TensorBase)["data"].__set__

# Before torch 2.8, a saved tensor cannot be looked at without unpacking it, which may start a recomputation.
CAN_INSPECT_SAVED_TENSORS = hasattr(SavedTensor, "unpack_hook") and hasattr(
    torch._C._autograd, "_top_saved_tensors_default_hooks"
)

_GRAD = inspect.unwrap(torch.autograd.grad).__code__
_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__
_NOTHING = nullcontext()


def never_compile(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """After a graph break, torch.compile takes up each function that runs. Unlike `disable`, this costs no call.

    Autograd's hooks need it, because they run on the caller's thread. From torch 2.7 it covers what they call too.
    """
    if hasattr(dynamo_types, "FrameExecStrategy"):
        skip = dynamo_types.FrameAction.SKIP
        eval_frame.set_code_exec_strategy(function.__code__, dynamo_types.FrameExecStrategy(skip, skip))
    else:
        eval_frame.skip_code(function.__code__)
    return function


def never_compile_instances(tensor_class: type) -> None:
    """Has torch.compile break its graph wherever such a tensor is used. torch 2.6 does so for every subclass."""
    if hasattr(torch._dynamo.config, "nontraceable_tensor_subclasses"):
        torch._dynamo.config.nontraceable_tensor_subclasses.add(tensor_class)


def in_backward() -> bool:
    return graph_task_id() != NO_GRAPH_TASK


def in_autograd_grad() -> bool:
    """Whether the running backward is a `torch.autograd.grad`, which writes to no parameter's `.grad`."""
    frame: FrameType | None = None if accumulates_every_gradient() else sys._getframe()
    while frame is not None and frame.f_code is not _GRAD and frame.f_code is not _BACKWARD:
        frame = frame.f_back
    return frame is not None and frame.f_code is _GRAD


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def gradient_hook_count(parameter: nn.Parameter) -> int:
    return len(parameter._backward_hooks or ()) + len(parameter._post_accumulate_grad_hooks or ())


def has_node_hooks(node: Node) -> bool:
    """All Python hooks of one kind share a dictionary, which only a new hook's handle leads to."""
    handles = [node.register_prehook(print), node.register_hook(print)]
    found = any(len(handle.hooks_dict_ref()) > 1 for handle in handles)
    for handle in handles:
        handle.remove()
    return found


@functools.lru_cache(maxsize=1024)
def _saved_slot_names(node_class: Any) -> list[str]:
    """The attributes under which such a node shows what it saved, without unpacking it."""
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def saved_slots(nodes: list[Node]) -> list[Any]:
    """Each SavedTensor of these nodes. It needs `CAN_INSPECT_SAVED_TENSORS`."""
    found = []
    names_of_each = list(map(_saved_slot_names, map(type, nodes)))
    # Most nodes save nothing, and this runs for every node of every call.
    for node, names in compress(zip(nodes, names_of_each, strict=True), names_of_each):
        for name in names:
            try:
                saved = getattr(node, name)
            except RuntimeError:
                continue  # A backward has freed them.
            if isinstance(saved, SavedTensor):
                found.append(saved)
            elif saved is not None:
                found += [slot for slot in saved if slot is not None]
    return found


def saved_tensor_hooks() -> Any:
    """The innermost pair of pack and unpack hooks, or None. It needs `CAN_INSPECT_SAVED_TENSORS`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def may_be_in_a_checkpoint() -> bool:
    """False rules out a non-reentrant checkpoint, whose forward and recomputation both run under such hooks."""
    return not CAN_INSPECT_SAVED_TENSORS or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def dispatch_modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(index) for index in range(torch._C._len_torch_dispatch_stack())]


@functools.cache
def _uses_of_a_lone_base() -> int:
    with torch.inference_mode(False):
        view: Any = torch.ones(1, device="cpu")[None]
        return view._base._use_count()


def is_view_of_a_live_tensor(tensor: Any) -> bool:
    """Whether it is a view whose base something else refers to, such as a node that waits for it as its gradient."""
    return tensor._base is not None and tensor._base._use_count() > _uses_of_a_lone_base()


def tensors_in_storage_of(tensor: Tensor) -> int:
    """How many tensors use its storage, itself included."""
    storage = tensor.untyped_storage()  # This object counts as a user too.
    return torch._C._storage_Use_Count(storage._cdata) - 1


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Sparse tensors and some others have no storage."""
    return torch._C._has_storage(first) and torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def is_from_checkpoint(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("torch.utils.checkpoint")


def profiler_range(label: str) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(label) if torch.autograd._profiler_enabled() else _NOTHING


def outside_modes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs a function that moves weights or gradients without grad, and apart from the model's torch modes."""

    @functools.wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        had_gradients = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            with torch._C.DisableTorchFunction():
                if torch._C._len_torch_dispatch_stack() or torch.is_inference_mode_enabled() or in_func_transform():
                    with _leave_special_modes():
                        return function(*args, **kwargs)
                return function(*args, **kwargs)
        finally:
            torch._C._set_grad_enabled(had_gradients)

    return run


@outside_modes
def give_a_version(tensor: Tensor) -> None:
    """Turns a tensor that was made in inference mode, and so counts no writes, into an ordinary one in its memory."""
    if tensor.is_inference():
        ordinary = torch.empty_strided((0,), (1,), dtype=tensor.dtype, device=tensor.device)
        ordinary.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        ordinary.requires_grad = tensor.requires_grad
        torch._C._swap_tensor_impl(tensor, ordinary)


def _leave_special_modes() -> AbstractContextManager[Any]:
    modes = dispatch_modes()
    selective = [mode for mode in modes if is_from_checkpoint(mode)]
    if not (selective or torch.is_inference_mode_enabled() or in_func_transform()):
        return _NOTHING
    # The special tensors of inference mode and torch.func cannot become a parameter's data.
    stack = ExitStack()
    stack.enter_context(torch._C._DisableFuncTorch())
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.no_grad())
    if selective:
        # A selective checkpoint expects the same operators in forward and recomputation. Other modes may watch on.
        inner = modes[modes.index(selective[0]) :]
        for _ in inner:
            stack.callback(torch._C._push_on_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack(None))
        for mode in inner:
            if mode not in selective:
                torch._C._push_on_torch_dispatch_stack(mode)
                stack.callback(torch._C._pop_torch_dispatch_stack, None)
    return stack


class _GraphTaskEnd:
    """Autograd calls this when a backward succeeds, and drops it uncalled when one raises."""

    def __init__(self, on_success: Callable[[], None], on_failure: Callable[[], None]) -> None:
        self.on_success = on_success
        self.on_failure = on_failure
        self.succeeded = False

    @never_compile
    def __call__(self) -> None:
        self.on_success()
        self.succeeded = True

    def __del__(self) -> None:
        if not self.succeeded:
            self.on_failure()


def at_graph_task_end(on_success: Callable[[], None], on_failure: Callable[[], None]) -> None:
    """`on_failure` runs in a finalizer, so it must not raise, warn or start a collective."""
    torch.autograd.Variable._execution_engine.queue_callback(_GraphTaskEnd(on_success, on_failure))


def script_as_operator(function: Callable[..., Any], operator: str) -> None:
    """Has TorchScript compile every call of the function to this operator."""
    torch.jit._builtins._register_builtin(function, operator)


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run before and after the module, by handle id."""
    return module._forward_pre_hooks, module._forward_hooks


def replace_forward_hooks(
    module: nn.Module,
    pre: RemovableHandle,
    post: RemovableHandle,
    before: Callable[..., Any],
    after: Callable[..., Any],
) -> None:
    """Swaps two hooks under their handles, which keeps their place among the user's hooks."""
    module._forward_pre_hooks[pre.id] = before
    module._forward_hooks[post.id] = after
    module._forward_pre_hooks_with_kwargs[pre.id] = True
    module._forward_hooks_always_called[post.id] = True
