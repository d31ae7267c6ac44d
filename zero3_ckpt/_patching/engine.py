"""Wraps the methods of one engine and its parts, so that the core hears of each forward, backward and step."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt import _optimizer
from zero3_ckpt._access import peers
from zero3_ckpt._compat import engines, module_tree, releases, torch_internals
from zero3_ckpt._core import masters, watched_shards
from zero3_ckpt._core.calls.tensors import Alias
from zero3_ckpt._core.context import CommContext
from zero3_ckpt._core.gradients.step import Step
from zero3_ckpt._core.gradients.step_state import Phase
from zero3_ckpt._core.param import missing, weight_of
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._patching import gradient_norm, hooks
from zero3_ckpt._patching.accumulation import Accumulation
from zero3_ckpt._patching.patches import patch, patch_item
from zero3_ckpt._switches import Options

_ATTRIBUTE = "_zero3_ckpt"


class PatchedEngine:
    """Owns the patches that every engine gets, with an optimizer or without. `attach` makes one for each engine."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, state: ModelState, options: Options) -> None:
        """Closing `undo` takes back all that this does. `take_over` does the rest."""
        self.state = state
        self.options = options
        self.context = CommContext.of(engines.process_group(engine))
        self._engine = engine
        self._offload: engines.Offload = engines.offload_of(engine)
        self._hooks = hooks.connect(undo, state)
        self._undo = undo
        self._wrap_methods(undo)
        if state.step is not None:
            _Training(undo, engine, state, state.step, self.context)
        elif releases.supports_loss_backward(engine):
            patch(undo, engine, "engine._backward_prologue", self._unless_frozen)
            patch(undo, engine, "engine._backward_prologue_per_tensor", lambda scale, gradient: gradient)
        setattr(engine, _ATTRIBUTE, self)
        undo.callback(delattr, engine, _ATTRIBUTE)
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
        patch(undo, engine, "engine.load_checkpoint", self._load)
        patch(undo, engine, "engine.load_module_state_dict", self._load_module)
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
        peers.explain(error)
        self.state.collectives.explain(error)

    def _without_loop_over_modules(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Under stage 3, DeepSpeed tells every module that a forward is running. The patch knows that already."""
        with ExitStack() as undo:
            patch_item(undo, self._engine, "engine.zero_optimization_partition_weights", lambda: False)
            return method(*args, **kwargs)

    def _unless_frozen(self, prologue: Callable[[], None]) -> None:
        """DeepSpeed refuses any backward through an engine with no optimizer, even a frozen reward model's."""
        if any(weight.parameter.requires_grad for weight in self.state.weights):
            prologue()

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._offload.partition_all_parameters()
        try:
            return load(*args, **kwargs)
        finally:
            self._forget_writes()
            masters.forget_edits(self._engine.optimizer)
            self.state.streams.synchronize()

    def _load_module(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        finally:
            self._forget_writes()

    def _forget_writes(self) -> None:
        """DeepSpeed loads a checkpoint's empty placeholders into the released parameters, which loses nothing."""
        for weight in missing(self.state.weights):
            weight.version = weight.parameter._version

    def _release_all(self, release_all: Callable[[], None]) -> None:
        if not self.state.release_all():
            release_all()
        masters.follow_shards(self._engine.optimizer)  # DeepSpeed releases all before it steps or saves.

    def _register_hooks(self, register: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        """Generation code removes DeepSpeed's hooks, and puts them back through this method."""
        result = register(module, *args, **kwargs)
        if not args and not kwargs:  # DeepSpeed's recursion passes its counter on.
            hooks.replace_stock_hooks(self._offload, *self._hooks)
        return result

    def _destroy(self, destroy: Callable[[], None]) -> None:
        self.state.abandon()
        destroy()
        self._undo.close()
        releases.drop_references(self._engine, self._offload)


class _Training:
    """Owns the patches that only an engine with an optimizer gets: those of its backward and its step."""

    def __init__(
        self, undo: ExitStack, engine: engines.Engine, state: ModelState, step: Step, context: CommContext
    ) -> None:
        self._engine = engine
        self._state = state
        self._step = step
        self._context = context
        self._update = _optimizer.attach(undo, engine, step.grad_sync.reducer, state.collectives)
        optimizer = engine.optimizer
        if releases.overwrites_gradients(optimizer):
            Accumulation(undo, optimizer, state.streams)

        patch(undo, engine, "engine.backward", self._backward)
        if releases.supports_loss_backward(engine):
            patch(undo, engine, "engine._backward_prologue_per_tensor", step.scale_output_gradient)
        patch(undo, optimizer, "optimizer.reduce_ready_partitions_and_remove_grads", self._gradient_ready)
        patch(undo, engine, "engine.allreduce_gradients", step.flush)
        patch(undo, optimizer, "optimizer.independent_gradient_partition_epilogue", step.finish_backward)

        patch(undo, optimizer, "optimizer.zero_grad", step.optimizer_zero_grad)
        patch(undo, engine, "engine.zero_grad", self._zero_grad)
        patch(undo, state.model, "model.zero_grad", self._zero_grad)
        patch(undo, optimizer.optimizer, "client_optimizer.zero_grad", self._zero_grad)

        patch(undo, engine, "engine.step", self._engine_step)
        patch(undo, optimizer, "optimizer.step", self._optimizer_step)
        patch(undo, optimizer, "optimizer.set_full_hp_param", self._set_master)
        patch(undo, optimizer, "optimizer.set_local_hp_param", self._set_master)
        if optimizer.model_parallel_rank == 0:  # Other ranks leave some parameters out.
            patch(undo, optimizer, "optimizer.get_grad_norm_direct", gradient_norm.with_joined_shards)

    def _backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        state = self._state
        step = self._step
        if isinstance(loss, Tensor) and loss.requires_grad and loss.is_leaf:
            loss = Alias.apply(loss)  # This is a cached loss, whose hook does the work. DeepSpeed refuses a leaf.
        if releases.scales_only_at_outputs(self._engine):
            loss, kwargs = self._scale_up_front(loss, *args, **kwargs)
            args = ()
        if step.state.phase is Phase.MANAGED or torch_internals.in_backward():
            return backward(loss, *args, **kwargs)
        state.recover()
        state.take_turn()
        with step.managed_backward():
            try:
                step.expect_gradients()
                with torch.autograd.set_multithreading_enabled(False):  # `backward_thread.py` says why.
                    return backward(loss, *args, **kwargs)
            except BaseException as error:
                state.collectives.backward_failed()
                state.abandon()
                step.fail()
                peers.explain(error)
                state.collectives.explain(error)
                raise

    def _scale_up_front(
        self, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> tuple[Any, dict[str, bool]]:
        steps = self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        return loss / steps, {"retain_graph": retain_graph, "scale_wrt_gas": False}

    def _gradient_ready(self, reduce: Callable[[Any], None], parameter: Any) -> None:
        """DeepSpeed's hooks are gone, but some of its code hands a gradient over by calling this method."""
        self._step.grad_sync.arrived(weight_of(parameter), parameter)

    def _zero_grad(self, zero_grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch_internals.in_backward():
            self._state.recover()
            self._step.zero_grad()
        return zero_grad(*args, **kwargs)

    def _set_master(
        self, set_master: Callable[..., None], value: Tensor, param: Any, *args: Any, **kwargs: Any
    ) -> None:
        """In float32 the master may be the shard itself. See [Note: watched shards]."""
        set_master(value, param, *args, **kwargs)
        watched_shards.note_write(param.ds_tensor)

    def _engine_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._step.micro_step()
        return step(*args, **kwargs)

    def _optimizer_step(self, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = self._state
        optimizer = self._engine.optimizer
        state.unwind()
        state.recover()
        self._step.before_step()
        self._update.check()
        with state.collectives.stepping():
            try:
                any_lacks_a_gradient = self._context.check_before_step(state, self._step.grad_sync.reducer)
                self._context.release_updated_weights(state)
                with state.updating():
                    result = self._update.run(partial(optimizer_step, *args, **kwargs), any_lacks_a_gradient)
            except BaseException as error:
                state.gatherer.rank_check.note(Collective.DISCARD)  # The others may have taken the step.
                peers.explain(error)
                state.collectives.explain(error)
                raise
        masters.forget_edits(optimizer)
        return result
