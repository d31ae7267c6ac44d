"""Has torch call modules straight through their `forward`, which saves the time that it spends on their hooks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils.hooks import RemovableHandle

_CALL = "_compiled_call_impl"  # If a module has this attribute, as after `module.compile()`, torch calls it instead.


class DirectCalls:
    """Covers those of the modules that have no hooks but the two given ones, and that torch calls in its usual way."""

    def __init__(self, modules: Iterable[nn.Module], before: Callable[..., Any], after: Callable[..., Any]) -> None:
        self._hooks_registered = RemovableHandle.next_id
        self._modules = [module for module in modules if _has_only(module, before, after)]
        self._direct: list[dict[str, Any]] = []

    def is_outdated(self) -> bool:
        return self._hooks_registered != RemovableHandle.next_id

    def begin(self) -> None:
        if torch._C._is_tracing() or _global_forward_pre_hooks or _global_forward_hooks:
            return
        for module in self._modules:
            attributes = vars(module)
            if _CALL not in attributes:
                attributes[_CALL] = module.forward
                self._direct.append(attributes)

    def end(self) -> None:
        for attributes in self._direct:
            del attributes[_CALL]
        self._direct.clear()


def _has_only(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> bool:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    has_backward_hooks = module._backward_hooks or module._backward_pre_hooks
    return hooks == [before, after] and not has_backward_hooks and type(module)._call_impl is nn.Module._call_impl
