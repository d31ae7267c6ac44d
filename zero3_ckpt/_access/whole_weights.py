"""What is left for `whole_weights()` to do: it guards the parameters that DeepSpeed sharded with the patch off."""

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import Init
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from zero3_ckpt._access import guard, process
from zero3_ckpt._compat import engines
from zero3_ckpt._core.param import is_sharded
from zero3_ckpt._model.parameters import states_of
from zero3_ckpt._model.scope import Code, outside_deepspeed, scope
from zero3_ckpt._patches import patch


class _AllSharded:
    """DeepSpeed keeps no list of its parameters, so they are looked for again whenever it has made new ones."""

    def __init__(self) -> None:
        self._by_index: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._made = 0

    def find(self) -> list[Any]:
        if self._made != Init.param_id:
            self._made = Init.param_id
            found = [item for item in gc.get_objects() if issubclass(type(item), nn.Parameter) and is_sharded(item)]
            self._by_index.update({parameter.ds_id: parameter for parameter in found})
        return list(self._by_index.values())


_all_sharded = _AllSharded()


def begin(undo: ExitStack) -> None:
    parameters = _all_sharded.find()
    for state in {state for parameter in parameters for state in states_of(parameter) if state.running}:
        call = state.running[-1]
        undo.callback(setattr, call, "leaves_reads_lazy", call.leaves_reads_lazy)
        call.leaves_reads_lazy = True
    if unguarded := [parameter for parameter in parameters if not guard.is_guarded(parameter)]:
        _guard_unpatched(undo, unguarded)
    undo.enter_context(outside_deepspeed())


def _guard_unpatched(undo: ExitStack, parameters: list[Any]) -> None:
    process.PATCHES.share(undo)
    for parameter in parameters:
        guard.guard(parameter, is_unpatched=True)
        undo.callback(guard.unguard, parameter)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine.backward", _run_stock_engine)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine.step", _run_stock_engine)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine.save_checkpoint", _run_stock_engine)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine.load_checkpoint", _run_stock_engine)
    calls: list[ExitStack] = []

    def before_call(module: nn.Module, _: Any) -> None:
        calls.append(ExitStack())
        if engines.has_stock_hooks(module):
            calls[-1].enter_context(scope(Code.DEEPSPEED))

    def after_call(*_: Any) -> None:
        if calls:
            calls.pop().close()

    undo.enter_context(register_module_forward_pre_hook(before_call))
    undo.enter_context(register_module_forward_hook(after_call, always_call=True))


def _run_stock_engine(method: Callable[..., Any], engine: DeepSpeedEngine, *args: Any, **kwargs: Any) -> Any:
    with scope(Code.DEEPSPEED if engines.has_stock_hooks(engine.module) else Code.USER):
        return method(*args, **kwargs)
