"""Runs DeepSpeed's optimizer step so that it changes what a torch optimizer's would."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from zero3_ckpt._compat import engines
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._optimizer.idle import IdleParameters
from zero3_ckpt._optimizer.untrained import UntrainedParameters


class Update:
    """Decides which weights an engine's step changes. The step's wrapper calls `check`, and later `run`."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, reducer: Reducer) -> None:
        self._optimizer = engine.optimizer
        self._reducer = reducer
        self._untrained = UntrainedParameters(undo, engine)
        self._idle = IdleParameters(undo, engine, reducer)
        self.step_sub_group = self._idle.step_sub_group
        self._trained = list(reducer.dtypes)

    def check(self) -> None:
        self._untrained.check()

    def run(self, step: Callable[[], Any], any_rank_lacks_a_gradient: bool) -> Any:
        if not self._optimizer.offload_optimizer:
            engines.hand_over_gradient_shards(self._optimizer)
        idle = self._idle.find() if any_rank_lacks_a_gradient else set()
        if idle or self._idle.is_any_behind():
            with ExitStack() as undo:
                self._idle.leave_out(undo, idle)
                result = step()
        else:
            result = step()
        self._reducer.shards_cleared()  # With offload, DeepSpeed's step does not call zero_grad().
        if not self._optimizer.overflow:
            ShardedParam.stepped([weight for weight in self._trained if weight not in idle] if idle else self._trained)
        return result
