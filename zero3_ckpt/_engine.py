"""Builds the parts of the patch for one engine, and wraps the engine's methods."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt import _hooks, _torch
from zero3_ckpt._comm import lookout, masters
from zero3_ckpt._comm.digest import Collective, Digest
from zero3_ckpt._comm.exchange import Exchange
from zero3_ckpt._comm.gatherer import Gatherer
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._deepspeed import engines, gradient_norm, legacy
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._lifetime import empty_uses
from zero3_ckpt._lifetime.tensors import Alias
from zero3_ckpt._runtime import Runtime, weights_in
from zero3_ckpt._schedule.blocks import find_blocks
from zero3_ckpt._schedule.gathers import Limits
from zero3_ckpt._self_check.checker import SelfCheck
from zero3_ckpt._step import Phase, Step
from zero3_ckpt._switches import Options
from zero3_ckpt._uneven import UnevenRuntime, UnevenTransport
from zero3_ckpt._weights import missing


class PatchedEngine:
    def __init__(self, undo: ExitStack, engine: engines.Engine, options: Options, exchange: Exchange | None) -> None:
        """Closing `undo` takes back all that this does. `take_over` does the rest."""
        offload: engines.Offload = engines.offload_of(engine)
        model, optimizer = offload.module, engines.optimizer_of(engine)
        self._engine, self._offload, self.options, self.exchange = engine, offload, options, exchange
        streams = Streams(optimizer and optimizer.reduce_and_partition_stream)
        self._digest = digest = Digest(engines.process_group(engine))
        is_sequential = legacy.gathers_sequentially(engine)
        prefetch = 0 if is_sequential else int(engine.zero_prefetch_bucket_size())
        # Uneven ranks would keep different weights, and a quantized copy cannot be compared with its shards. Without
        # prefetch, a forward can rely on each weight being read from its shards only when its module is called.
        may_keep = exchange is None and not offload.zero_quantized_weights and prefetch > 0
        limits = Limits(
            prefetch=prefetch,
            live=int(engine.zero_max_live_parameters()),
            reuse_distance=int(engine.zero_max_reuse_distance()) if may_keep else 0,
        )
        weights = weights_in(model)
        blocks, block_size = find_blocks(model, limits.live if limits.prefetch else 0)
        self.live_limit_for_overlap = 2 * block_size if limits.prefetch and 0 < limits.live < 2 * block_size else None
        quantizes = offload.zero_quantized_weights
        check = SelfCheck(
            options.first_checked_steps, model, weights, block_size, streams, digest, optimizer, quantizes
        )
        self._step = step = None
        if check.gradients is not None:
            sharded = [found for found in map(weights_in, blocks) if not all(w.parameter.ds_persist for w in found)]
            in_blocks = {weight for found in sharded for weight in found}
            self._step = step = Step(
                undo, engine, streams, digest, check.gradients, in_blocks, block_size, options.eager_reduce
            )

        swapper = next((w.parameter.nvme_swapper for w in weights if w.parameter.nvme_swapper is not None), None)
        layout = (streams, digest, check.weights, swapper, quantizes, is_sequential)
        if exchange is None:
            self.runtime = Runtime(undo, model, Gatherer(*layout), check, limits, blocks, block_size, step)
            self.runtime.lookout = lookout.join(undo, digest)
        else:
            transport = UnevenTransport(exchange, check, block_size, *layout)
            self.runtime = UnevenRuntime(undo, model, transport, check, limits, blocks, block_size, step)
        self.runtime.persistent_parameters = offload.persistent_parameters
        self.runtime.join_other_engines(undo)
        self._wrap_methods(undo, optimizer)
        engine._zero3_ckpt = self  # The diagnostics look for this.
        undo.callback(delattr, engine, "_zero3_ckpt")
        streams.synchronize()  # The shards were written on a stream that no gather waits for.

    def _wrap_methods(self, undo: ExitStack, optimizer: engines.Optimizer | None) -> None:
        engine, offload = self._engine, self._offload
        Patch.FORWARD.apply(undo, engine, self._forward)
        for patch in (Patch.FORWARD_PROLOGUE, Patch.FORWARD_EPILOGUE):
            if hasattr(type(engine), patch.method):
                patch.apply(undo, engine, self._without_loop_over_modules)
        Patch.LOAD.apply(undo, engine, self._load)
        Patch.LOAD_MODULE.apply(undo, engine, self._load_module)
        Patch.REGISTER_HOOKS.apply(undo, offload, self._register_hooks)
        Patch.RELEASE_ALL.apply(undo, offload, self._release_all)
        Patch.DESTROY.apply(undo, offload, self._destroy)
        Patch.RESTART_TRACE.apply(undo, offload.get_param_coordinator(), lambda restart: None)
        if optimizer is None:
            if legacy.supports_loss_backward(engine):
                Patch.BACKWARD_PROLOGUE.apply(undo, engine, self._unless_frozen)
                Patch.SCALE_OUTPUT_GRADIENT.apply(undo, engine, lambda scale, gradient: gradient)
            return
        Patch.BACKWARD.apply(undo, engine, self._backward)
        if legacy.supports_loss_backward(engine):
            Patch.SCALE_OUTPUT_GRADIENT.apply(undo, engine, self._scale_output_gradient)
        Patch.STEP.apply(undo, optimizer, self._optimizer_step)
        if optimizer.model_parallel_rank == 0:  # Other ranks leave some parameters out.
            Patch.GRADIENT_NORM.apply(undo, optimizer, gradient_norm.with_joined_shards)
        Patch.ENGINE_STEP.apply(undo, engine, self._engine_step)
        Patch.ENGINE_ZERO_GRAD.apply(undo, engine, self._zero_grad)
        Patch.MODEL_ZERO_GRAD.apply(undo, offload.module, self._zero_grad)
        Patch.CLIENT_ZERO_GRAD.apply(undo, optimizer.optimizer, self._zero_grad)

    def take_over(self, undo: ExitStack) -> None:
        """Removes DeepSpeed's hooks, which cannot be taken back. `undo` is closed when the engine is destroyed."""
        self._undo = undo
        _hooks.replace_stock_hooks(self._offload, *self.runtime.hooks)
        if self._step is not None:
            engines.stop_reducing(self._step.optimizer, needs_buckets=None in self._step.reducer.dtypes.values())

    # Forward

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        depth = self._before_forward()
        try:
            return forward(*args, **kwargs)
        except BaseException as error:
            self._after_failed_forward(depth, error)
            raise

    @torch.compiler.disable
    def _before_forward(self) -> int:
        self.runtime.take_turn()
        return len(self.runtime.running)

    @torch.compiler.disable
    def _after_failed_forward(self, depth: int, error: BaseException) -> None:
        self.runtime.unwind(depth)
        for module in self._offload.module.modules():
            # DeepSpeed 0.16.4 would go on gathering every parameter that is read.
            if hasattr(module._parameters, "_in_forward"):
                module._parameters._in_forward = False
        self.runtime.explain(error)

    def _without_loop_over_modules(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Under stage 3, DeepSpeed tells every module that a forward is running. The patch knows that already."""
        attributes = self._engine.__dict__
        attributes["zero_optimization_partition_weights"] = bool
        try:
            return method(*args, **kwargs)
        finally:
            del attributes["zero_optimization_partition_weights"]

    # Backward

    def _backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        step, runtime = self._step, self.runtime
        assert step is not None
        if isinstance(loss, Tensor) and loss.requires_grad and loss.is_leaf:
            loss = Alias.apply(loss)  # This is a cached loss, whose hook does the work. DeepSpeed refuses a leaf.
        if legacy.scales_only_at_outputs(self._engine):
            loss, args, kwargs = self._scale_up_front(loss, *args, **kwargs)
        if step.phase is Phase.MANAGED or _torch.in_backward():
            return backward(loss, *args, **kwargs)
        runtime.recover()
        runtime.take_turn()
        Step.managed.append(step)
        try:
            runtime.expect_gradients(Phase.MANAGED)
            with torch.autograd.set_multithreading_enabled(False):  # `_threads.py` says why.
                return backward(loss, *args, **kwargs)
        except BaseException as error:
            runtime.note_failure()
            runtime.abandon()
            step.fail()
            runtime.explain(error)
            if isinstance(error, RuntimeError):
                empty_uses.explain(loss, error, runtime.weights)
            raise
        finally:
            Step.managed.remove(step)
            step.end()

    def _unless_frozen(self, prologue: Callable[[], None]) -> None:
        """DeepSpeed refuses any backward through an engine with no optimizer, even a frozen reward model's."""
        if any(weight.parameter.requires_grad for weight in self.runtime.weights):
            prologue()

    def _scale_up_front(self, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        steps = self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        return loss / steps, (), {"retain_graph": retain_graph, "scale_wrt_gas": False}

    def _scale_output_gradient(self, scale: Callable[[Any], Any], gradient: Any) -> Any:
        """DeepSpeed divides by the accumulation steps here, which is right for `loss.backward()` alone."""
        assert self._step is not None
        if _torch.in_autograd_grad():
            return gradient
        self._step.was_scaled_at_outputs = True
        return gradient if Step.managed else scale(gradient)

    # The step

    def _zero_grad(self, zero_grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._step is not None
        if not _torch.in_backward():
            self.runtime.recover()
            self._step.zero_grad()
        return zero_grad(*args, **kwargs)

    def _engine_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._step is not None
        self._step.micro_batch_ended()
        return step(*args, **kwargs)

    def _optimizer_step(self, optimizer_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step, runtime = self._step, self.runtime
        assert step is not None
        runtime.unwind()
        runtime.recover()
        step.before_step()
        with runtime.stepping():
            try:
                self._check_gradients()
                for peer in runtime.peers:
                    if not peer.is_busy():
                        peer.schedule.release_all()  # A loop may now write to any engine's shards, as an average does.
                runtime.backward.stepped()
                step.clear()
                result = optimizer_step(*args, **kwargs)
            except BaseException as error:
                self._digest.note(Collective.DISCARD)  # The others may have taken the step.
                runtime.explain(error)
                raise
        masters.forget_edits(step.optimizer)
        runtime.streams.synchronize()
        runtime.thread.release()
        return result

    def _check_gradients(self) -> None:
        spoilt = [weight for peer in self.runtime.peers if (weight := peer.edits.settle()) is not None]
        if fault := self._digest.compare(spoilt[0].index + 1 if spoilt else 0):
            self._engine.optimizer.zero_grad()
            names = {weight.index: weight.name for peer in self.runtime.peers for weight in peer.weights}
            raise Zero3CkptError(
                f"In this step a forward began to change {names.get(fault - 1)}, another weight of its block, or a "
                "cast of it, through `.data`. Backward used the unchanged values, so the step's gradients were "
                "discarded, and no weight has changed. Repeat the step, or resume from a checkpoint: a change that "
                "is there from the start is followed. Or make the change without `.data`, on a copy."
            )
        for peer in self.runtime.peers:
            peer.gatherer.wait_for_all()
            peer.self_check.before_step(is_own=peer is self.runtime)

    # The rest

    def _load(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._offload.partition_all_parameters()
        try:
            return load(*args, **kwargs)
        finally:
            self._forget_writes()
            masters.forget_edits(self._engine.optimizer)
            self.runtime.streams.synchronize()

    def _load_module(self, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return load(*args, **kwargs)
        finally:
            self._forget_writes()

    def _forget_writes(self) -> None:
        """DeepSpeed loads a checkpoint's empty placeholders into the released parameters, which loses nothing."""
        for weight in missing(self.runtime.weights):
            weight.version = weight.parameter._version

    def _release_all(self, release_all: Callable[[], None]) -> None:
        if not self.runtime.release_all():
            release_all()
        masters.follow_shards(self._engine.optimizer)  # DeepSpeed releases all before it steps or saves.

    def _register_hooks(self, register: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        result = register(module, *args, **kwargs)
        if not args and not kwargs:  # DeepSpeed's recursion passes its counter on.
            _hooks.replace_stock_hooks(self._offload, *self.runtime.hooks)
        return result

    def _destroy(self, destroy: Callable[[], None]) -> None:
        self.runtime.abandon()
        destroy()
        self._undo.close()
        legacy.drop_references(self._engine, self._offload)
