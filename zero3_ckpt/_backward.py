"""The phase of an engine's backward: who started it, who scales the loss, and what happens when it raises."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines, legacy
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._gradients import Gradients, Step
from zero3_ckpt._lifetime.tensors import Alias


class Phase(Enum):
    IDLE = auto()
    MANAGED = auto()  # Inside this engine's `backward`, which scales the loss and flushes the bucket.
    DIRECT = auto()  # Inside any other backward, such as `loss.backward()` or another engine's.
    FLUSH_DEFERRED = auto()  # Still direct. DeepSpeed wanted to flush, but calls are open and have more to add.
    FAILED = auto()  # A direct backward raised. Its gradients are dropped when the engine is next used.


class Host(Protocol):
    """The rest of the patched engine."""

    def expect_gradients(self, is_managed: bool) -> None:
        """A backward that may write to `.grad` begins."""

    def abandon(self) -> None:
        """Ends every running and open call, and frees what was gathered for them."""

    def explain(self, loss: Any, error: RuntimeError) -> None:
        """Raises a clearer error, if this one is of a known kind."""


class Backward:
    _managed_anywhere = 0  # The `engine.backward` calls that are running. One loss may pass through two engines.

    def __init__(self, undo: ExitStack, engine: engines.Engine, gradients: Gradients, host: Host) -> None:
        self._engine, self._gradients, self._host = engine, gradients, host
        self.phase = Phase.IDLE
        self._was_scaled_at_outputs = False
        Patch.BACKWARD.apply(undo, engine, self._backward)
        Patch.FLUSH.apply(undo, engine, self._flush)
        if legacy.supports_loss_backward(engine):
            Patch.SCALE_OUTPUT_GRADIENT.apply(undo, engine, self._scale_output_gradient)

    def task_began(self) -> None:
        if self.phase is Phase.FAILED:
            self._drop_gradients()
        if self.phase is Phase.IDLE:
            self.phase = Phase.DIRECT
            if not _torch.in_autograd_grad():
                self._host.expect_gradients(is_managed=False)

    def task_ended(self, inside_forward: bool) -> None:
        is_managed = self.phase is Phase.MANAGED
        self._gradients.backward_ended(by_other_engine=not is_managed and Backward._managed_anywhere > 0)
        if is_managed:
            return
        must_flush, self.phase = self.phase is Phase.FLUSH_DEFERRED, Phase.IDLE
        # A backward that a forward runs, as tiled losses do, is finished by the one that follows.
        if must_flush or (not inside_forward and self._is_ready_to_flush()):
            self._engine.allreduce_gradients()
        if not inside_forward:
            self._was_scaled_at_outputs = False

    def task_failed(self) -> None:
        if self.phase is not Phase.MANAGED:
            self.phase = Phase.FAILED

    def recover(self) -> None:
        """Call this outside backward. A phase other than idle then means that the last one raised."""
        if self.phase not in (Phase.IDLE, Phase.MANAGED):
            self._abort()

    def _abort(self) -> None:
        self._host.abandon()
        self._drop_gradients()

    def _drop_gradients(self) -> None:
        self.phase, self._was_scaled_at_outputs = Phase.IDLE, False
        optimizer = self._engine.optimizer
        for _ in range(getattr(optimizer, "_backward_active_depth", 0)):
            optimizer.exit_backward()  # A backward that raised never counts itself out.
        self._gradients.backward_failed()  # This comes last, because it may warn, and warnings may be errors.

    def _is_ready_to_flush(self) -> bool:
        """DeepSpeed finishes a `loss.backward()` only if it is the first through an engine call's outputs."""
        engine, optimizer = self._engine, self._engine.optimizer
        if self._gradients.state is not Step.PENDING or not engine.enable_backward_allreduce:
            return False
        scaler = optimizer.custom_loss_scaler or getattr(optimizer, "torch_autocast_gradscaler", None)
        needs_scaling = scaler or optimizer.loss_scale != 1 or engine.gradient_accumulation_steps() > 1
        return not engine.inside_no_sync_ctxt and (self._was_scaled_at_outputs or not needs_scaling)

    def _backward(self, backward: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loss, Tensor) and loss.requires_grad and loss.is_leaf:
            loss = Alias.apply(loss)  # This is a cached loss, whose hook does the work. DeepSpeed refuses a leaf.
        if legacy.scales_only_at_outputs(self._engine):
            loss, args, kwargs = self._scale_up_front(loss, *args, **kwargs)
        if self.phase is Phase.MANAGED or _torch.in_backward():
            return backward(loss, *args, **kwargs)
        self.recover()
        self._host.expect_gradients(is_managed=True)
        self.phase = Phase.MANAGED
        Backward._managed_anywhere += 1
        try:
            with torch.autograd.set_multithreading_enabled(False):  # `_threads.py` says why.
                return backward(loss, *args, **kwargs)
        except BaseException as error:
            self._abort()
            if isinstance(error, RuntimeError):
                self._host.explain(loss, error)
            raise
        finally:
            self.phase, self._was_scaled_at_outputs = Phase.IDLE, False
            Backward._managed_anywhere -= 1

    def _scale_up_front(self, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        steps = self._engine.gradient_accumulation_steps() if scale_wrt_gas else 1
        return loss / steps, (), {"retain_graph": retain_graph, "scale_wrt_gas": False}

    def _scale_output_gradient(self, scale: Callable[[Any], Any], gradient: Any) -> Any:
        """DeepSpeed divides by the accumulation steps here, which is right for `loss.backward()` alone."""
        if _torch.in_autograd_grad():
            return gradient
        self._was_scaled_at_outputs = True
        return gradient if Backward._managed_anywhere else scale(gradient)

    def _flush(self, flush: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.phase in (Phase.DIRECT, Phase.FLUSH_DEFERRED):
            self.phase = Phase.FLUSH_DEFERRED
        else:
            flush(*args, **kwargs)
