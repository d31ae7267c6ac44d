"""Patches one engine. This wraps its forward, `training` its backward and step, and `saving` its checkpoints."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch

from zero3_ckpt._access.engine import GuardedEngine
from zero3_ckpt._access.lone_calls import LoneCalls
from zero3_ckpt._channel.channel import explain
from zero3_ckpt._compat import engines, module_tree, releases
from zero3_ckpt._core.context import CommContext
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._engine.saving import Saving
from zero3_ckpt._engine.training import Training
from zero3_ckpt._model import hooks, hpz
from zero3_ckpt._optimizer.choice import Choice
from zero3_ckpt._patches import patch, patch_item
from zero3_ckpt._switches import Options

_ATTRIBUTE = "_zero3_ckpt"


def _is_asked_from_elsewhere() -> bool:
    """A signal handler or a thread may save at this moment, and has to learn that the weights are sharded."""
    return sys._getframe(1).f_code.co_name not in ("_forward_prologue", "_forward_epilogue")


class PatchedEngine:
    """Owns the patches that every engine gets, with an optimizer or without. `attach` makes one for each engine."""

    def __init__(
        self, undo: ExitStack, engine: engines.Engine, state: ModelState, options: Options, choice: Choice | None
    ) -> None:
        """Closing `undo` takes back all that this does. `take_over` does the rest."""
        self.state = state
        self.options = options
        self.context = CommContext.of(engines.process_group(engine))
        self._engine = engine
        self._offload: engines.Offload = engines.offload_of(engine)
        self._hooks = hooks.connect(undo, state, LoneCalls(state))
        self._undo = undo
        self._wrap_methods(undo)
        hpz.take_over(undo, state, engines.may_quantize(engine))
        guarded = GuardedEngine(undo, engine, state)
        self.optimizer_state = None if choice is None else Training(undo, engine, state, guarded, choice).update.state
        Saving(undo, engine, state, guarded, self.optimizer_state)
        if choice is None and releases.supports_loss_backward(engine):
            patch(undo, engine, "engine._backward_prologue", self._unless_frozen)
            patch(undo, engine, "engine._backward_prologue_per_tensor", lambda scale, gradient: gradient)
        setattr(engine, _ATTRIBUTE, self)
        undo.callback(delattr, engine, _ATTRIBUTE)
        for weight in state.groups.persistent():
            weight.bring_back_to_device()  # Lightning moves the model to the host between two engines.
        state.streams.synchronize()  # The shards were written on a stream that no gather waits for.

    @staticmethod
    def of(engine: engines.Engine) -> "PatchedEngine | None":
        return vars(engine).get(_ATTRIBUTE)

    def take_over(self, undo: ExitStack) -> None:
        """Removes DeepSpeed's hooks, which cannot be taken back. `undo` is closed when the engine is destroyed."""
        self._undo = undo
        hooks.replace_stock_hooks(self._offload, *self._hooks)
        if (reducer := self.state.collectives.reducer) is not None:
            engines.stop_reducing(reducer.optimizer, needs_buckets=None in reducer.dtypes.values())

    def _wrap_methods(self, undo: ExitStack) -> None:
        engine = self._engine
        offload = self._offload
        patch(undo, engine, "engine.forward", self._forward, compiles_inside=True)
        if hasattr(type(engine), "_forward_prologue"):  # These two exist from 0.16.5.
            patch(undo, engine, "engine._forward_prologue", self._without_loop_over_modules)
            patch(undo, engine, "engine._forward_epilogue", self._without_loop_over_modules)
        # Gradients are sharded as they arrive, so there is no reduction to put off.
        patch(undo, engine, "engine.no_sync", lambda no_sync: nullcontext())
        patch(undo, offload, "offload._register_deepspeed_module", self._register_hooks)
        patch(undo, offload, "offload.partition_all_parameters", self._release_all)
        patch(undo, offload, "offload.destroy", self._destroy)
        # Without this method DeepSpeed records no trace, and so prefetches nothing.
        patch(undo, offload.get_param_coordinator(), "coordinator.reset_step", lambda reset_step: None)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        depth = self._before_forward()
        try:
            return forward(*args, **kwargs)
        except BaseException as error:
            self._after_failed_forward(depth, error)
            raise

    @torch.compiler.disable
    def _before_forward(self) -> int:
        self.state.take_turn()
        return len(self.state.running)

    @torch.compiler.disable
    def _after_failed_forward(self, depth: int, error: BaseException) -> None:
        self.state.unwind(depth)  # torch runs no hook after a KeyboardInterrupt.
        for module in module_tree.modules(self._offload.module):
            # DeepSpeed 0.16.4 would go on gathering every parameter that is read.
            if hasattr(module._parameters, "_in_forward"):
                module._parameters._in_forward = False
        explain(error)

    def _without_loop_over_modules(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Under stage 3, DeepSpeed tells every module that a forward is running. The patch knows that already."""
        with ExitStack() as undo:
            patch_item(undo, self._engine, "engine.zero_optimization_partition_weights", _is_asked_from_elsewhere)
            return method(*args, **kwargs)

    def _unless_frozen(self, prologue: Callable[[], None]) -> None:
        """DeepSpeed refuses any backward through an engine with no optimizer, even a frozen reward model's."""
        if any(weight.parameter.requires_grad for weight in self.state.weights):
            prologue()

    def _release_all(self, release_all: Callable[[], None]) -> None:
        if not self.state.release_all():
            release_all()

    def _register_hooks(self, register: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """Generation code removes DeepSpeed's hooks, and puts them back through this method."""
        result = register(module, *args, **kwargs)
        if not args and not kwargs:  # DeepSpeed's recursion passes its counter on.
            hooks.replace_stock_hooks(self._offload, *self._hooks)
        return result

    def _destroy(self, destroy: Callable[[], None]) -> None:
        self.state.abandon()
        self.state.store_edits(self.state.weights)
        destroy()
        self._undo.close()
        releases.drop_references(self._engine, self._offload)
