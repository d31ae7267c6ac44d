"""Patches one engine. Every change is made on that engine's own objects, and undone when it is destroyed."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

import zero3_ckpt
from zero3_ckpt import _refusals
from zero3_ckpt._calls import Calls
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._gradients import Gradients
from zero3_ckpt._graph import Sums
from zero3_ckpt._hooks import ModuleHooks
from zero3_ckpt._internals import autograd, buckets, shards, support, zero
from zero3_ckpt._prefetch import Prefetch
from zero3_ckpt._tensors import Alias
from zero3_ckpt._threads import OneThread
from zero3_ckpt._wrapping import wrap

logger = logging.getLogger("zero3_ckpt")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def attach(engine: zero.Engine, eager_reduce: bool) -> None:
    offload, optimizer = zero.offload_of(engine), zero.optimizer_of(engine)
    if offload is None:
        return
    if _refusals.has_data_parallel(engine.module):
        engine.destroy()
        raise Zero3CkptError(_refusals.DATA_PARALLEL)
    if option := zero.unsafe_option(engine):
        _leave_stock(f"it cannot make {option} safe. Turn that off to use the patch")
        return
    missing = zero.missing_attributes(offload) + shards.missing_attributes(offload)
    if missing := missing + (buckets.missing_attributes(optimizer) if optimizer else []):
        raise support.unsupported(f"missing or changed: {', '.join(missing)}")
    hooks = zero.stock_hooks(offload)
    if offload.module not in hooks or not all(found.is_complete() for found in hooks.values()):
        _leave_stock("its module hooks are not DeepSpeed's own. Remove the patch that replaces them to use this one")
        return
    PatchedEngine(engine, offload, optimizer, eager_reduce)
    if engine.global_rank == 0:
        _log(f"zero3_ckpt {zero3_ckpt.__version__}: this ZeRO-3 engine is patched ({type(engine.module).__name__})")


def _leave_stock(reason: str) -> None:
    warnings.warn(f"zero3_ckpt leaves this engine wholly stock: {reason}.", Zero3CkptWarning, stacklevel=5)


def _log(message: str) -> None:
    handler = logging.NullHandler() if logger.hasHandlers() else logging.StreamHandler()
    logger.addHandler(handler)
    logger.info(message)
    logger.removeHandler(handler)


class PatchedEngine:
    """Joins the parts, and follows the engine through backward and step."""

    _engine_backwards = 0  # running now, on any engine: one loss may pass through two

    def __init__(
        self, engine: zero.Engine, offload: zero.Offload, optimizer: zero.Optimizer | None, eager_reduce: bool
    ) -> None:
        self._engine, self._offload, self.eager_reduce = engine, offload, eager_reduce
        undo = self._undo = ExitStack()
        self._shards = shards.Shards(undo, offload)
        self._calls = Calls(self._shards, self)
        self._prefetch = Prefetch(undo, offload, self._shards, self._calls)
        self._thread = OneThread(undo)
        self._hooks = ModuleHooks(undo, offload, self._shards, self._calls, self._thread.claim, self._forward_failed)
        self._gradients = Gradients(undo, optimizer, self._calls.rescue) if optimizer else None
        self._in_own_backward = self._in_plain_backward = self._scaled_at_outputs = self._flush_is_due = False
        wrap(undo, offload, "destroy", self._destroy)
        wrap(undo, engine, "forward", self._forward)
        if optimizer is not None:
            wrap(undo, engine, "backward", self._backward)
            wrap(undo, engine, "allreduce_gradients", self._flush)
            wrap(undo, engine, "zero_grad", self._zero_grad)
            wrap(undo, optimizer, "step", self._step)
            if hasattr(engine, buckets.SCALE_OUTPUT_GRADIENT):
                wrap(undo, engine, buckets.SCALE_OUTPUT_GRADIENT, self._scale_output_gradient)
        engine._zero3_ckpt = self  # for the diagnostics
        undo.callback(delattr, engine, "_zero3_ckpt")

    # What the calls report

    def may_split(self, parameter: nn.Parameter) -> bool:
        return self.eager_reduce and self._gradients is not None and self._gradients.may_split(parameter)

    def call_closed(self, parameters: list[nn.Parameter], gradients: Sums) -> None:
        if self._gradients is not None:
            self._gradients.call_closed(parameters, gradients)

    def backward_began(self) -> None:
        if self._gradients is not None and not self._in_own_backward:
            self._in_plain_backward = True
            self._gradients.backward_began()

    def backward_ended(self) -> None:
        is_due, self._in_plain_backward, self._flush_is_due = self._flush_is_due, False, False
        if is_due:
            self._engine.allreduce_gradients()
        if self._calls.frames:
            return  # one that a forward runs, as tiled losses do
        self._prefetch.backward_ended()
        if not self._in_own_backward:
            self._finish_plain_backward()

    def backward_failed(self) -> None:
        if not self._in_own_backward:
            self._discard_backward()

    def _forward_failed(self) -> None:
        if self._calls.frames or autograd.task_id() != autograd.NO_TASK:
            return  # what encloses it may catch the error and go on
        zero.leave_forward(self._offload.module)
        self._shards.release_unheld()
        self._prefetch.start_over()

    def _discard_backward(self) -> None:
        self._in_plain_backward = self._scaled_at_outputs = self._flush_is_due = False
        self._shards.release_unheld()
        self._prefetch.start_over()
        if self._gradients is not None:
            self._gradients.backward_failed()

    def _finish_plain_backward(self) -> None:
        """After loss.backward(). DeepSpeed finishes it only if it is the first through an engine call's outputs."""
        scaled, self._scaled_at_outputs = self._scaled_at_outputs, False
        engine = self._engine
        if self._gradients is None or not self._gradients.unflushed or not buckets.reduces_after_backward(engine):
            return
        if scaled or (engine.gradient_accumulation_steps() == 1 and not buckets.needs_loss_scaling(engine.optimizer)):
            engine.allreduce_gradients()

    # The engine's methods

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        depth = len(self._calls.frames)
        try:
            return forward(*args, **kwargs)
        except BaseException:
            if len(self._calls.frames) > depth:  # torch runs no hook for a KeyboardInterrupt
                self._hooks.unwind(depth)
                self._forward_failed()
            raise

    def _backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loss, Tensor) and loss.requires_grad and loss.is_leaf:
            loss = Alias.apply(loss)  # a cached loss, whose hook does the work
        if buckets.scales_only_at_outputs(self._engine):
            loss, args, kwargs = self._scale_up_front(loss, *args, **kwargs)
        if self._in_own_backward or autograd.task_id() != autograd.NO_TASK:
            return backward(loss, *args, **kwargs)
        self._thread.claim()
        self._calls.abandon_backward()
        assert self._gradients is not None
        self._gradients.backward_began()
        self._in_own_backward = True
        PatchedEngine._engine_backwards += 1
        try:
            return backward(loss, *args, **kwargs)
        except BaseException:
            self._hooks.unwind()
            self._calls.abandon_backward()
            self._discard_backward()
            raise
        finally:
            self._in_own_backward = self._scaled_at_outputs = False
            PatchedEngine._engine_backwards -= 1

    def _scale_up_front(self, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        steps = self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        return loss / steps, (), {"retain_graph": retain_graph, "scale_wrt_gas": False}

    def _scale_output_gradient(self, scale: Callable[[Any], Any], gradient: Any) -> Any:
        """DeepSpeed divides by the accumulation steps here, which is right for loss.backward() alone."""
        if torch.is_grad_enabled() and not autograd.accumulates_everything():
            return gradient  # a gradient penalty's slope
        self._scaled_at_outputs = True
        return gradient if PatchedEngine._engine_backwards else scale(gradient)

    def _flush(self, flush: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """DeepSpeed ends a loss.backward() at its last gradient hook, when open calls still have shares to add."""
        if self._in_plain_backward:
            self._flush_is_due = True
        else:
            flush(*args, **kwargs)

    def _zero_grad(self, zero_grad: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Stock's leaves the reduced shards alone, and loops rely on that, except to recover from a failure."""
        self._calls.abandon_backward()
        if self._gradients is not None and (self._gradients.just_failed or self._gradients.unflushed):
            self._engine.optimizer.zero_grad()
        zero_grad(*args, **kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._gradients is not None
        self._hooks.unwind()
        self._calls.abandon_backward()
        if self._gradients.unflushed:
            raise Zero3CkptError(
                "This step's gradients come from a loss.backward() that DeepSpeed did not see, so it has neither "
                "scaled nor reduced them. Call engine.backward(loss) in its place."
            )
        if self._gradients.step_had_failure:
            self._engine.allreduce_gradients()  # the failed backward never handed its shards to the optimizer
        self._prefetch.stepped()
        self._calls.forget_uses()
        result = step(*args, **kwargs)
        self._shards.weights_changed()
        self._gradients.stepped()
        return result

    def _destroy(self, destroy: Callable[[], None]) -> None:
        self._hooks.unwind()
        destroy()
        self._undo.close()
        zero.drop_references(self._engine, self._offload)
