"""Wraps the backward and the step of an engine that has an optimizer."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._access.engine import GuardedEngine
from zero3_ckpt._channel.channel import explain
from zero3_ckpt._compat import engines, releases, subclasses, torch_internals
from zero3_ckpt._core import masters, watched_shards
from zero3_ckpt._core.calls.tensors import Alias
from zero3_ckpt._core.context import CommContext
from zero3_ckpt._core.gradients.step_state import Phase
from zero3_ckpt._core.param import weight_of
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._engine import gradient_norm
from zero3_ckpt._engine.accumulation import Accumulation
from zero3_ckpt._frameworks.script_step import ScriptStep
from zero3_ckpt._model.scope import Code, calling_frame, scope
from zero3_ckpt._model.signals import delaying_handlers
from zero3_ckpt._optimizer import direct_backward
from zero3_ckpt._optimizer.choice import Choice
from zero3_ckpt._optimizer.methods import OtherMethods, StepMethod
from zero3_ckpt._optimizer.update import Update
from zero3_ckpt._patches import patch


class Training:
    """Owns the patches that only an engine with an optimizer gets: those of its backward and its step."""

    def __init__(
        self, undo: ExitStack, engine: engines.Engine, state: ModelState, guarded: GuardedEngine, choice: Choice
    ) -> None:
        assert state.step is not None
        self._engine = engine
        self._state = state
        self._step = step = state.step
        self._guarded = guarded
        self._context = CommContext.of(engines.process_group(engine))
        self.update = Update(undo, engine, state, step, choice)
        self._script = ScriptStep(undo, engine, state, self.update.clipping, guarded)
        self._step_method = StepMethod(undo, engine, self._script.step)
        OtherMethods(undo, engine, state, self.update.state, guarded)
        direct_backward.divide_at_the_loss(undo, engine)
        optimizer = engine.optimizer
        overwrites = releases.overwrites_gradients(optimizer)
        self._accumulation = Accumulation(undo, optimizer, state.streams) if overwrites else None

        patch(undo, engine, "engine.backward", self._backward)
        if releases.supports_loss_backward(engine):
            patch(undo, engine, "engine._backward_prologue_per_tensor", step.scale_output_gradient)
            patch(undo, engine, "engine.scale", self._scale)
        patch(undo, optimizer, "optimizer.reduce_ready_partitions_and_remove_grads", self._gradient_ready)
        patch(undo, engine, "engine.allreduce_gradients", step.flush)
        patch(undo, optimizer, "optimizer.independent_gradient_partition_epilogue", self._finish_backward)

        patch(undo, optimizer, "optimizer.zero_grad", self._discard_gradients)
        patch(undo, engine, "engine.zero_grad", self._zero_grad)
        patch(undo, state.model, "model.zero_grad", self._zero_grad)
        patch(undo, optimizer.optimizer, "client_optimizer.zero_grad", self._zero_grad)

        patch(undo, engine, "engine.step", self._engine_step)
        patch(undo, engine, "engine.get_global_grad_norm", self._script.gradient_norm)
        patch(undo, optimizer, "optimizer.step", self._optimizer_step)
        patch(undo, optimizer, "optimizer._optimizer_step", self.update.step_sub_group)
        patch(undo, optimizer, "optimizer.offload_states", self._offload_states)
        patch(undo, optimizer, "optimizer.reload_states", self._reload_states)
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
        # On stock, a GPU's thread runs all of backward, so every rank's signal handlers run when that has ended.
        with delaying_handlers(), step.managed_backward():
            try:
                step.expect_gradients()
                self.update.gradients.note_loss(loss)
                with torch.autograd.set_multithreading_enabled(False):  # `backward_thread.py` says why.
                    return backward(loss, *args, **kwargs)
            except BaseException as error:
                state.collectives.backward_failed()
                state.abandon()
                step.fail()
                explain(error)
                raise

    def _scale(self, scale: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._step.overflow:
            self._step.finish_discarding()
        return scale(*args, **kwargs)

    def _scale_up_front(
        self, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> tuple[Any, dict[str, bool]]:
        steps = self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        return loss / steps, {"retain_graph": retain_graph, "scale_wrt_gas": False}

    def _gradient_ready(self, reduce: Callable[[Any], None], parameter: Any) -> None:
        """DeepSpeed's hooks are gone, but some of its code hands a gradient over by calling this method."""
        self._step.grad_sync.arrived(weight_of(parameter), parameter)

    def _finish_backward(self, epilogue: Callable[[], None]) -> None:
        epilogue = partial(_run_loop_over_parameters, epilogue)
        self.update.clipping.forget()
        with scope(Code.DEEPSPEED):
            accumulation = self._accumulation
            self._step.finish_backward(epilogue if accumulation is None else partial(accumulation.finish, epilogue))

    def _discard_gradients(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        def clear() -> None:
            _run_loop_over_parameters(zero_grad, *args, **kwargs)
            if self._accumulation is not None:
                self._accumulation.restart()

        self._step.optimizer_zero_grad(clear)

    def _zero_grad(self, zero_grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch_internals.in_backward():
            self._state.recover()
            caller = calling_frame()
            call = f"the zero_grad() at {caller.f_code.co_filename}:{caller.f_lineno}"
            sets_to_none = args[0] if args else kwargs.get("set_to_none", True)
            if sets_to_none or not self.update.gradients.fill_with_zeros(call):
                self._step.zero_grad(call)
        with scope(Code.DEEPSPEED):  # It is to see autograd's own `.grad`, since the rules above cover the shards.
            return zero_grad(*args, **kwargs)

    def _set_master(
        self, set_master: Callable[..., None], value: Tensor, param: Any, *args: Any, **kwargs: Any
    ) -> None:
        """In float32 the master may be the shard itself. See [Note: watched shards]."""
        set_master(value, param, *args, **kwargs)
        weight = weight_of(param)
        was_outdated = weight.is_outdated()
        masters.note_assignment(self._engine.optimizer, param, None if weight.is_swapped_out() else weight.own_shard())
        watched_shards.note_write(param.ds_tensor)
        if not was_outdated:
            weight.note_shard_version()  # One rank may do this alone, so a persistent copy stays as on stock.

    def _engine_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._script.allows_engine_step():
            return None
        with delaying_handlers():
            self._step.micro_step()
            return step(*args, **kwargs)

    def _optimizer_step(self, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._step_method.take(partial(self._take_step, partial(optimizer_step, *args, **kwargs)))

    def _take_step(self, take_step: Callable[[], Any]) -> Any:
        state = self._state
        if self._accumulation is not None:
            take_step = partial(self._accumulation.step, take_step)
        with self.update.around_step(), self._guarded.changing_shards(has_begun=False):
            state.unwind()
            state.recover()
            self._step.before_step()
            self.update.check()
            with state.collectives.stepping():
                try:
                    any_lacks_a_gradient = self._context.check_before_step(state, self._step.grad_sync.reducer)
                    self._guarded.change_begins()
                    self._context.release_updated_weights(state)
                    with state.updating():
                        result = self.update.run(take_step, any_lacks_a_gradient)
                except BaseException as error:
                    for sibling in self._context.states:
                        sibling.gatherer.rank_check.failed_steps += 1
                    explain(error)
                    raise
            self._script.stepped()
        return result

    def _offload_states(self, offload: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.update.state.moving(), scope(Code.DEEPSPEED):
            offload(*args, **kwargs)

    def _reload_states(self, reload: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.update.state.moving(), scope(Code.DEEPSPEED):
            reload(*args, **kwargs)
        self._guarded.restore_casts()


def _run_loop_over_parameters(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Such a method runs none of the user's code, and would pay for each parameter's guard several times."""
    with subclasses.without_subclass_functions():
        method(*args, **kwargs)
