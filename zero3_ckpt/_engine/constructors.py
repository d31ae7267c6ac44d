"""Wraps the constructors of DeepSpeed's engines, which is how each new one is found."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deepspeed import DeepSpeedEngine, InferenceEngine
from torch import nn

from zero3_ckpt._access.engine import building_an_engine, unguard
from zero3_ckpt._engine.patched import PatchedEngine
from zero3_ckpt._optimizer.groups import refuse_if_in_use
from zero3_ckpt._patches import Shared, patch

_callbacks: list[Callable[[Any], None]] = []


def on_new_engine(undo: ExitStack, callback: Callable[[Any], None], first: bool = False) -> None:
    """Passes each training engine to the callback once it is built, until `undo` is closed."""
    WRAPPED.share(undo)
    _callbacks.insert(0 if first else len(_callbacks), callback)
    undo.callback(_callbacks.remove, callback)


def _construct(construct: Callable[..., None], engine: Any, *args: Any, **kwargs: Any) -> None:
    refuse_if_in_use(kwargs.get("optimizer"))
    model = next((value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)), None)
    with building_an_engine(model, kwargs) as arguments:
        construct(*args, **arguments)
    try:
        for callback in list(_callbacks) if isinstance(engine, DeepSpeedEngine) else ():
            callback(engine)
    finally:
        if model is not None and PatchedEngine.of(engine) is None:
            unguard(model)


def _wrap(undo: ExitStack) -> None:
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine.__init__", _construct)
    patch(undo, InferenceEngine, "InferenceEngine.__init__", _construct)


WRAPPED = Shared(_wrap)
