"""Wraps the methods with which an engine saves and loads."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

from deepspeed import DeepSpeedEngine

from zero3_ckpt._access.engine import GuardedEngine
from zero3_ckpt._checkpoints.load import load_checkpoint, module_loaded
from zero3_ckpt._checkpoints.saver import Saver
from zero3_ckpt._compat import engines
from zero3_ckpt._core.param import missing
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._frameworks.script_step import ScriptStep
from zero3_ckpt._model.scope import Code, scope
from zero3_ckpt._model.signals import delaying_handlers
from zero3_ckpt._optimizer.state import OptimizerState
from zero3_ckpt._patches import Shared, patch

_ATTRIBUTE = "_zero3_ckpt_saving"  # The engine's attribute that holds its `Saving`.


class Saving:
    """Owns those wrappers for one engine."""

    def __init__(
        self,
        undo: ExitStack,
        engine: engines.Engine,
        state: ModelState,
        guarded: GuardedEngine,
        optimizer_state: OptimizerState | None,
    ) -> None:
        self._engine = engine
        self._state = state
        self._guarded = guarded
        self._optimizer_state = optimizer_state
        self._saver = Saver(engine)
        setattr(engine, _ATTRIBUTE, self)
        undo.callback(delattr, engine, _ATTRIBUTE)
        WRAPPED_SAVE.share(undo)
        patch(undo, engine, "engine.module_state_dict", self._module_state)
        patch(undo, engine, "engine._zero3_consolidated_16bit_state_dict", self._whole_state)
        patch(undo, engine, "engine.load_checkpoint", self._load)
        patch(undo, engine, "engine.load_module_state_dict", self._load_module)

    def save(self, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._guarded.all_ranks_come_to("save a checkpoint")
        self._before_save()
        writes = self._state.shard_writes
        with delaying_handlers(), scope(Code.DEEPSPEED), nullcontext() if writes is None else writes.masters_updated():
            return self._saver.save(save, *args, **kwargs)

    def _module_state(self, make_state: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with scope(Code.DEEPSPEED):
            return self._saver.state_to_save(make_state(*args, **kwargs))

    def _whole_state(self, make_state: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._guarded.all_ranks_come_to("save whole weights")
        self._before_save()
        with scope(Code.DEEPSPEED):
            return make_state(*args, **kwargs)

    def _load(self, load: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        offload: engines.Offload = engines.offload_of(engine)
        self._guarded.all_ranks_come_to("load a checkpoint")
        if (script := ScriptStep.of(engine)) is not None:
            script.before_load()
        if (step := self._state.step) is not None and step.overflow:
            step.discard()  # Later, this would lower the loaded scale.
        with ExitStack() as stack:
            if self._optimizer_state is not None:
                stack.enter_context(self._optimizer_state.changing())
                stack.enter_context(self._optimizer_state.as_on_stock())
            stack.enter_context(self._guarded.changing_shards())
            offload.partition_all_parameters()
            try:
                self._saver.wait()
                path, client_state = load_checkpoint(engine, load, *args, **kwargs)
            finally:
                self._forget_writes()
                self._state.streams.synchronize()
            if path is not None:
                self._state.masters_copied_to_shards()
        return path, client_state

    def _load_module(self, load: Callable[..., None], /, checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        with scope(Code.DEEPSPEED):
            try:
                load(checkpoint, *args, **kwargs)
            finally:
                self._forget_writes()
            module_loaded(self._engine, checkpoint)

    def _before_save(self) -> None:
        if (script := ScriptStep.of(self._engine)) is not None:
            script.first_step.before_save()

    def _forget_writes(self) -> None:
        """DeepSpeed loads a checkpoint's empty placeholders into the released parameters, which loses nothing."""
        for weight in missing(self._state.weights):
            weight.accept_version()


def _save(save: Callable[..., Any], engine: engines.Engine, /, *args: Any, **kwargs: Any) -> Any:
    saving = vars(engine).get(_ATTRIBUTE)
    return save(*args, **kwargs) if saving is None else saving.save(save, *args, **kwargs)


# The save is wrapped on the class, and early, so that overrides and other wrappers see the final folder.
WRAPPED_SAVE = Shared(lambda undo: patch(undo, DeepSpeedEngine, "DeepSpeedEngine.save_checkpoint", _save))
