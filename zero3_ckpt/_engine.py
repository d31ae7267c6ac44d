"""Joins the parts of the patch for one engine, and passes events between them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zero3_ckpt import _torch
from zero3_ckpt._backward import Backward
from zero3_ckpt._deepspeed import engines, legacy
from zero3_ckpt._deepspeed.buckets import Buckets
from zero3_ckpt._deepspeed.hooks import ModuleHooks
from zero3_ckpt._deepspeed.parameters import Parameters
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._deepspeed.streams import Streams
from zero3_ckpt._deepspeed.user_gathers import UserGathers
from zero3_ckpt._gradients import Gradients, NoGradients
from zero3_ckpt._lifetime import empty_uses
from zero3_ckpt._lifetime.backward import BackwardCalls
from zero3_ckpt._lifetime.forward import ForwardCalls
from zero3_ckpt._lifetime.records import Call
from zero3_ckpt._schedule.blocks import label_blocks
from zero3_ckpt._schedule.digest import Digest
from zero3_ckpt._schedule.exchange import Exchange
from zero3_ckpt._schedule.gathers import Limits, Schedule
from zero3_ckpt._schedule.history import BACKWARD
from zero3_ckpt._switches import Options
from zero3_ckpt._threads import OneThread
from zero3_ckpt._uneven import UnevenRanks
from zero3_ckpt._weights import Weight


class PatchedEngine:
    def __init__(self, engine: engines.Engine, options: Options, exchange: Exchange | None) -> None:
        undo = ExitStack()
        offload: engines.Offload = engines.offload_of(engine)
        optimizer = engines.optimizer_of(engine)
        self._undo, self._engine, self._offload, self.options = undo, engine, offload, options
        self._streams = Streams(engines.gather_stream(offload), optimizer and optimizer.reduce_and_partition_stream)
        self._digest = Digest(engines.process_group(engine), engines.device())
        self.parameters = Parameters(offload, self._streams, self._digest)
        blocks = label_blocks(offload.module, self.parameters.in_module)
        block_size = max((sum(weight.size for weight in block) for block in blocks), default=0)
        limits = Limits(
            prefetch=int(engine.zero_prefetch_bucket_size()),
            live=int(engine.zero_max_live_parameters()),
            reuse_distance=int(engine.zero_max_reuse_distance()),
        )
        running: list[Call] = []
        self.uneven_ranks = exchange and UnevenRanks(undo, exchange, offload, self.parameters, block_size, running)
        self._schedule = Schedule(self.parameters, limits, block_size)
        self._thread = OneThread()
        undo.callback(self._thread.release)

        self._gradients: Gradients | None = None
        self._backward: Backward | None = None
        if optimizer is not None:
            buckets = Buckets(undo, optimizer, self.parameters, self._streams, self._digest, self)
            if self.uneven_ranks:
                self.uneven_ranks.route_reductions(undo, optimizer, buckets)
            self._gradients = Gradients(undo, engine, buckets, block_size, options.eager_reduce)
            self._backward = Backward(undo, engine, self._gradients, self)
            Patch.STEP.apply(undo, optimizer, self._step)
            Patch.ENGINE_ZERO_GRAD.apply(undo, engine, self._zero_grad)
            Patch.MODEL_ZERO_GRAD.apply(undo, offload.module, self._zero_grad)
            Patch.CLIENT_ZERO_GRAD.apply(undo, optimizer.optimizer, self._zero_grad)

        self._backward_calls = BackwardCalls(
            self._schedule, self._gradients or NoGradients(), self, running, block_size
        )
        self._forward_calls = ForwardCalls(self._schedule, self._backward_calls)
        self._user_gathers = UserGathers(undo, offload, self.parameters, self._streams, self._forward_calls)
        self._hooks = ModuleHooks(undo, offload, self.parameters, self._forward_calls, self)
        Patch.FORWARD.apply(undo, engine, self._forward)
        Patch.DESTROY.apply(undo, offload, self._destroy)
        engine._zero3_ckpt = self  # The diagnostics look for this.
        undo.callback(delattr, engine, "_zero3_ckpt")

    # The outermost module call

    def forward_began(self, module: nn.Module) -> None:
        if self._backward_calls.current_task() is None:
            self._recover()
            self._schedule.begin(module)
            self.parameters.ensure_persistent()
        if torch.is_grad_enabled():
            self._thread.claim()

    def forward_ended(self) -> None:
        if not _torch.in_backward():
            self._return_to_user(is_training=torch.is_grad_enabled())

    def forward_failed(self) -> None:
        if not _torch.in_backward():  # Inside backward, this is how a checkpoint stops its recomputation early.
            engines.leave_forward(self._offload.module)
            self._schedule.discard()

    # The outermost graph task

    def backward_began(self) -> None:
        if self._backward is not None:
            self._backward.task_began()
        if not self._forward_calls.running:
            self._user_gathers.expire()
            self._schedule.begin(BACKWARD)
            self.parameters.ensure_persistent()

    def backward_ended(self) -> None:
        if not self._forward_calls.running:
            self._return_to_user(is_training=True)
        if self._backward is not None:
            self._backward.task_ended(inside_forward=bool(self._forward_calls.running))

    def backward_failed(self) -> None:
        if self._backward is not None:
            self._backward.task_failed()
        if not self._forward_calls.running:
            self._schedule.discard()

    def _return_to_user(self, is_training: bool) -> None:
        self._schedule.pause()
        if self.uneven_ranks:
            # Nothing is kept, so that code which gathers only what is missing asks for the same on every rank.
            self._schedule.finish()
            self.uneven_ranks.call_ended(is_training)

    # Gradients

    def expect_gradients(self, is_managed: bool) -> None:
        assert self._gradients is not None
        # In both of these cases, another rank may get gradients even if this one gets none.
        self._gradients.backward_began(reduces_in_any_case=is_managed or self.uneven_ranks is not None)
        if self.uneven_ranks:
            self.uneven_ranks.backward_begins()

    def arriving(self) -> None:
        self._backward_calls.current_task()  # This may be the first sign that a backward is running.

    def arrived(self, weight: Weight) -> None:
        assert self._gradients is not None
        self._gradients.arrived(weight)

    # Failures

    def abandon(self) -> None:
        self._hooks.unwind()
        self._backward_calls.abandon()
        self._schedule.discard()
        if self.uneven_ranks:
            self.uneven_ranks.abandon()

    def explain(self, loss: Any, error: RuntimeError) -> None:
        empty_uses.explain(loss, error, self.parameters.all)

    def _recover(self) -> None:
        """Cleans up after a `loss.backward()` that raised, which nothing could do at the time."""
        self._backward_calls.abandon()
        if self._backward is not None:
            self._backward.recover()

    # The wrapped methods

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        depth = len(self._forward_calls.running)
        try:
            return forward(*args, **kwargs)
        except BaseException:
            if len(self._forward_calls.running) > depth:
                self._hooks.unwind(depth)
                if depth == 0:
                    self.forward_failed()
            raise

    def _zero_grad(self, zero_grad: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._gradients is not None
        if not _torch.in_backward():
            self._recover()
            self._gradients.zero_grad()
        return zero_grad(*args, **kwargs)

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._gradients is not None
        self._hooks.unwind()
        self._recover()
        self._gradients.before_step()
        if self.uneven_ranks:
            self.uneven_ranks.before_step()
        self._digest.compare()
        self._schedule.finish()
        self._backward_calls.stepped()
        self._gradients.stepped()
        result = step(*args, **kwargs)
        self._streams.synchronize()
        self._thread.release()
        return result

    def _destroy(self, destroy: Callable[[], None]) -> None:
        self.abandon()
        destroy()
        self._undo.close()
        legacy.drop_references(self._engine, self._offload)
