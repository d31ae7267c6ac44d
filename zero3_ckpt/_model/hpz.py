"""Takes hpZ over from DeepSpeed, for the models whose shards the patch moves itself. See [Note: two levels]."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deepspeed.runtime.zero.partition_parameters import Init

from zero3_ckpt._core.hpz.gatherer import TwoLevelGatherer
from zero3_ckpt._core.hpz.nodes import can_take_over
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._model.parameters import ATTACHMENT
from zero3_ckpt._patches import Shared, patch, patch_item


def take_over(undo: ExitStack, state: ModelState, quantizes: bool = False) -> None:
    """Call this once the state's parameters are attached. To DeepSpeed they then look as they would without hpZ."""
    if not can_take_over(state.weights, quantizes):
        return
    for weight in state.weights:
        parameter = weight.parameter
        if parameter.ds_zero_param_process_group is not None:
            until_detached = getattr(parameter, ATTACHMENT).undo  # Another engine may share it for longer.
            _NO_STOCK_SECONDARIES.share(until_detached)
            patch_item(until_detached, parameter, "parameter.ds_zero_param_process_group", None)
            until_detached.callback(setattr, weight.hpz, "secondary", None)
            parameter.ds_secondary_tensor = None

    gatherer = state.gatherer
    reducer = state.collectives.reducer
    if isinstance(gatherer, TwoLevelGatherer) and reducer is not None:

        def drop_trained(invalidate: Callable[[], None]) -> None:
            gatherer.drop_secondaries(reducer.dtypes)
            invalidate()

        patch(undo, reducer.optimizer, "optimizer.invalidate_secondary_tensor", drop_trained)


def _unless_taken_over(make_secondary: Callable[..., None], init: Any, parameter: Any, **kwargs: Any) -> None:
    if parameter.ds_zero_param_process_group is not None:
        make_secondary(parameter, **kwargs)


def _wrap_init(undo: ExitStack) -> None:
    patch(undo, Init, "Init._partition_param_sec", _unless_taken_over)


_NO_STOCK_SECONDARIES = Shared(_wrap_init)
