"""Has torch call modules as if the patch's two hooks were not there, which saves the time of its path for hooks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.hooks import RemovableHandle

Hook = Callable[..., Any]
_CALL = "_compiled_call_impl"  # If a module has this attribute, as after `module.compile()`, torch calls it instead.


class DirectCalls:
    """From `begin` to `end`, these modules go straight to their `forward` unless they have other hooks too."""

    def __init__(self, modules: Iterable[nn.Module], before: Hook, after: Hook) -> None:
        self._handles_made = RemovableHandle.next_id  # This moves whenever any hook is registered.
        usual = [module for module in modules if _has_only(module, before, after)]
        self._calls = [(vars(module), _direct_call(module, self._handles_made)) for module in usual]

    def is_outdated(self) -> bool:
        return self._handles_made != RemovableHandle.next_id

    def begin(self) -> None:
        if not torch._C._is_tracing():
            for attributes, call in self._calls:
                attributes.setdefault(_CALL, call)

    def end(self) -> None:
        for attributes, call in self._calls:
            if attributes.get(_CALL) is call:
                del attributes[_CALL]


def _has_only(module: nn.Module, before: Hook, after: Hook) -> bool:
    if _global_forward_pre_hooks or _global_forward_hooks or type(module)._call_impl is not nn.Module._call_impl:
        return False
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return hooks == [before, after] and not (module._backward_pre_hooks or module._backward_hooks)


def _direct_call(module: nn.Module, handles_made: int) -> Callable[..., Any]:
    attributes = vars(module)

    def call(*args: Any, **kwargs: Any) -> Any:
        hook_count = len(attributes["_forward_pre_hooks"]) + len(attributes["_forward_hooks"])
        if hook_count == 2 and RemovableHandle.next_id == handles_made:
            return module.forward(*args, **kwargs)
        return module._call_impl(*args, **kwargs)

    return call
