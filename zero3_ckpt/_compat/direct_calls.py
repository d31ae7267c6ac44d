"""Has torch call modules as if the patch's two hooks were not there, which saves the time of its path for hooks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

Hook = Callable[..., Any]
_CALL = "_compiled_call_impl"  # If a module has this attribute, as after `module.compile()`, torch calls it instead.


class DirectCalls:
    """From `begin` to `end`, these modules go straight to their `forward` unless they have other hooks too."""

    def __init__(self, modules: Iterable[nn.Module], before: Hook, after: Hook) -> None:
        usual = [module for module in modules if type(module)._call_impl is nn.Module._call_impl]
        self._calls = [(vars(module), _direct_call(module, before, after)) for module in usual]

    def begin(self) -> None:
        if not torch._C._is_tracing():
            for attributes, call in self._calls:
                attributes.setdefault(_CALL, call)

    def end(self) -> None:
        for attributes, call in self._calls:
            if attributes.get(_CALL) is call:
                del attributes[_CALL]


def _direct_call(module: nn.Module, before: Hook, after: Hook) -> Callable[..., Any]:
    attributes = vars(module)

    def call(*args: Any, **kwargs: Any) -> Any:
        hooks = (*attributes["_forward_pre_hooks"].values(), *attributes["_forward_hooks"].values())
        has_other_hooks = hooks != (before, after) or _global_forward_pre_hooks or _global_forward_hooks
        if has_other_hooks or torch.is_grad_enabled():
            return module._call_impl(*args, **kwargs)
        return module.forward(*args, **kwargs)

    return call
