"""Decides what each of the user's operations needs of a sharded parameter. See [Note: gathering on touch]."""

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from zero3_ckpt._access import copies
from zero3_ckpt._access.window import Window
from zero3_ckpt._compat import torch_internals
from zero3_ckpt._core.calls.tensors import find_tensors
from zero3_ckpt._core.on_touch import OnTouch
from zero3_ckpt._core.param import AVAILABLE, ShardedParam, is_sharded
from zero3_ckpt._patching import linear
from zero3_ckpt._patching.parameters import states_of
from zero3_ckpt._patching.patches import patch

_SHAPE = {"shape", "size", "numel", "nelement", "nbytes", "dim", "ndim", "ndimension", "__len__", "is_contiguous"}
_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_METHODS_WITHOUT_VALUES = {
    "__hash__", "element_size", "get_device", "is_complex", "is_floating_point", "register_hook",
    "register_post_accumulate_grad_hook", "requires_grad_", "new_empty", "new_full", "new_ones", "new_zeros",
}  # fmt: skip
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# These read or write the shards, so every edit has to be stored first.
_ENGINE_METHODS = ("backward", "step", "save_checkpoint", "load_checkpoint", "empty_partition_cache", "destroy")
_PASSES_CALLS_ON = ("torch.", "copy.", "deepspeed.runtime.zero.linear.", f"{linear.__name__}.")


class GatherOnTouch(TorchFunctionMode):
    """Gathers the weights of each operation that the user's code runs."""

    def __init__(self, undo: ExitStack, window: Window, is_implicit: bool) -> None:
        """It works until `undo` is closed. An implicit one was not asked for, so it lets a rank log or save alone."""
        super().__init__()
        self.window, self._is_implicit = window, is_implicit
        self._user_gathers: Counter[int] = Counter()
        self._engine_calls = 0  # Those that began inside this block, and gather for themselves.
        self._outer = OnTouch.mode
        if self._outer is not None:
            self._outer.window.flush()
        undo.callback(setattr, OnTouch, "mode", self._outer)
        OnTouch.mode = self
        linear.TORCH_LINEAR.share(undo)
        copies.WITHOUT_ENGINE.share(undo)
        for name in _ENGINE_METHODS:
            patch(undo, DeepSpeedEngine, f"DeepSpeedEngine.{name}", self._in_engine)
        patch(undo, nn.Parameter, "Parameter.__reduce_ex__", self._pickle)
        patch(undo, GatheredParameters, "GatheredParameters.__enter__", self._user_gather_begins)
        patch(undo, GatheredParameters, "GatheredParameters.__exit__", self._user_gather_ends)
        undo.enter_context(register_module_forward_pre_hook(lambda module, _: self._count_call(module, +1)))
        undo.enter_context(register_module_forward_hook(lambda m, *_: self._count_call(m, -1), always_call=True))
        self.__enter__()
        undo.callback(torch_internals.remove_function_mode, self)

    def is_gathering(self) -> bool:
        """Under a GatheredParameters, a constructor's rank 0 may rightly work alone."""
        return OnTouch.mode is self and not self._engine_calls and not (self._is_implicit and self._user_gathers)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.is_gathering():
            return function(*args, **kwargs)
        if function in _BACKWARDS:
            return self._in_engine(function, None, *args, **kwargs)
        name, parameters = getattr(function, "__name__", ""), _sharded_in(args, kwargs)
        if is_property := name in ("__get__", "__set__"):
            name = function.__self__.__name__
        needs_values = name in _PROPERTIES_WITH_VALUES if is_property else name not in _METHODS_WITHOUT_VALUES
        if not parameters or not (needs_values or name in _SHAPE) or self._is_exempt(name, sys._getframe(1)):
            return function(*args, **kwargs)
        if name in _SHAPE and args:
            whole = args[0] if args[0].ds_status is AVAILABLE else args[0].new_empty(args[0].ds_shape, device="meta")
            return function(whole, *args[1:], **kwargs)
        if name.startswith("_foreach_") and args:
            return self._run_singly(function, args, kwargs)
        return self._run(function, args, kwargs)

    def _run_singly(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A foreach operation would need every weight in its lists at once."""
        results: list[Any] = []
        for index in range(len(args[0])):
            own = [value[index : index + 1] if isinstance(value, (list, tuple)) else value for value in args]
            named = {k: v[index : index + 1] if isinstance(v, (list, tuple)) else v for k, v in kwargs.items()}
            results += self._run(function, own, named) or ()
        return tuple(results)

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        found = [self.window.weight_of(p) for p in _sharded_in(args, kwargs) if id(p) not in self._user_gathers]
        weights = [weight for weight in dict.fromkeys(found) if not weight.gathered_by_user]
        self.window.hold(weights)
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        with ExitStack() as stack:
            if not all(states_of(weight.parameter) for weight in weights):
                # Nothing will gather these for backward, so autograd has to keep their data.
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
            start = torch_internals.next_sequence_number()
            result = function(*args, **kwargs)
        by_runtime: dict[Any, list[ShardedParam]] = {}
        for weight in weights:
            for runtime in states_of(weight.parameter)[:1]:
                by_runtime.setdefault(runtime, []).append(weight)
        for runtime, used in by_runtime.items():
            runtime.record_operation(start, used, find_tensors(result))
        return result

    def _is_exempt(self, name: str, frame: FrameType | None) -> bool:
        """DeepSpeed and the patch expect empty parameters, and so does the casting or moving of a model."""
        if self._is_implicit and name in ("__repr__", "__format__"):
            return True
        while frame is not None and frame.f_code.co_name != "__init__":
            home = f"{frame.f_globals.get('__name__')}."
            if not home.startswith(_PASSES_CALLS_ON):
                return home.startswith(("deepspeed.", "zero3_ckpt."))
            if frame.f_code.co_name == "_apply" and home == f"{nn.Module.__module__}.":
                return True
            if self._is_implicit and frame.f_code.co_name == "state_dict":
                return not _is_in_a_constructor(frame)
            frame = frame.f_back
        return frame is not None and str(frame.f_globals.get("__name__")).startswith(("deepspeed.", "zero3_ckpt."))

    def _pickle(self, reduce: Callable[[int], Any], parameter: nn.Parameter, protocol: int) -> Any:
        """A sharded parameter is saved as a plain one, without DeepSpeed's attributes, which cannot be pickled."""
        if not is_sharded(parameter) or not self.is_gathering():
            return reduce(protocol)
        return nn.Parameter(self._run(Tensor.detach, [parameter], {}), parameter.requires_grad).__reduce_ex__(protocol)

    def _in_engine(self, method: Callable[..., Any], _: Any, *args: Any, **kwargs: Any) -> Any:
        self.window.flush()
        self._engine_calls += 1
        try:
            return method(*args, **kwargs)
        finally:
            self._engine_calls -= 1

    def _count_call(self, module: nn.Module, change: int) -> None:
        if isinstance(module._parameters, ZeROOrderedDict) and torch_internals.forward_hooks(module)[0]:
            self._engine_calls += change
            self.window.flush()

    def _user_gather_begins(self, enter: Callable[[], None], context: Any) -> None:
        if context.enabled:
            self.window.flush()
        enter()
        self._user_gathers += Counter(map(id, context.params if context.enabled else ()))

    def _user_gather_ends(self, leave: Callable[..., Any], context: Any, *error: Any) -> Any:
        self._user_gathers -= Counter(map(id, context.params if context.enabled else ()))
        return leave(*error)


def _sharded_in(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    lists = [value if isinstance(value, (list, tuple)) else [value] for value in (*args, *kwargs.values())]
    return [item for items in lists for item in items if isinstance(item, Tensor) and is_sharded(item)]


def _is_in_a_constructor(frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False
