"""Runs a model that was built under `zero.Init` and has no engine, such as a teacher or a text encoder.

Each such module gets a hook that does nothing until the module is called with empty weights. The first that is
gets a `ModelState` for itself and everything inside it. An engine that takes the model later removes all of this.
"""

from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import _init_external_params
from torch import nn

from zero3_ckpt._access.lone_calls import LoneCalls
from zero3_ckpt._compat import module_tree, torch_internals
from zero3_ckpt._core.param import AVAILABLE, NOT_AVAILABLE, is_sharded
from zero3_ckpt._model import build, hooks, hpz

_END = "_zero3_ckpt_end"  # Each module of such a runtime has the function that ends it under this name.


def mark(module: nn.Module) -> None:
    if (
        any(map(is_sharded, module_tree.parameters(module)))
        and _first_call not in torch_internals.forward_hooks(module)[0].values()
    ):
        nn.Module.register_forward_pre_hook(module, _first_call, prepend=True, with_kwargs=True)


def hand_over(model: nn.Module) -> None:
    """Removes every trace from a model that an engine has taken."""
    _end_runtimes(model)
    for module in module_tree.modules(model):
        _unmark(module)


def _unmark(module: nn.Module) -> None:
    table = torch_internals.forward_hooks(module)[0]
    for key in [key for key, hook in table.items() if hook is _first_call]:
        del table[key]


def _end_runtimes(model: nn.Module) -> None:
    for module in module_tree.modules(model):
        if _END in vars(module):
            vars(module)[_END]()


def _first_call(module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or _END in vars(module) or "ds_id" in vars(module):
        return
    if getattr(partition_parameters.top_level_context, "patched", False):
        return  # A constructor calls a model that is unfinished. Its guarded parameters serve that call.
    sharded: list[Any] = [parameter for parameter in module_tree.parameters(module) if is_sharded(parameter)]
    if not sharded:
        _unmark(module)  # This is a plain copy of such a model.
    # The user's own gather may serve this call, and on one rank alone.
    is_served = any(p.ds_status is AVAILABLE and not p.ds_persist for p in sharded)
    candidates = module_tree.own_parameters(module) if is_served else sharded
    if any(getattr(parameter, "ds_status", None) is NOT_AVAILABLE for parameter in candidates):
        _start_runtime(module)(module, args, kwargs)


def _start_runtime(model: nn.Module) -> hooks.Hook:
    _end_runtimes(model)
    for module in module_tree.modules(model):
        _init_external_params(module)
    with ExitStack() as undo:
        state = build.state_without_engine(undo, model)
        state.streams.synchronize()
        before, after = hooks.connect(undo, state, LoneCalls(state))
        hpz.take_over(undo, state)
        for weight in state.weights:
            if weight.parameter.ds_status is AVAILABLE and not weight.parameter.ds_persist:
                weight.user_gathers()
        for module in module_tree.modules(model):
            undo.enter_context(nn.Module.register_forward_pre_hook(module, before, prepend=True, with_kwargs=True))
            undo.enter_context(nn.Module.register_forward_hook(module, after, always_call=True))
            undo.callback(vars(module).pop, _END, None)
        undo.callback(state.abandon)
        ending = undo.pop_all()
    for module in module_tree.modules(model):
        vars(module)[_END] = lambda: ending.close()  # A deep copy would copy a bound method's object.
    return before
