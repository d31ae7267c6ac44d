"""Trains ranks that call different modules, by sending every collective through an exchange.

See [Note: uneven ranks]. The schedule runs on each rank as ever. Its gathers and reductions become requests here.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch.distributed as dist

from zero3_ckpt import _torch
from zero3_ckpt._comm.exchange import Exchange, Point
from zero3_ckpt._comm.gatherer import Gatherer
from zero3_ckpt._comm.reducer import Reducer
from zero3_ckpt._comm.shards import index_of
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._runtime import Runtime
from zero3_ckpt._self_check.checker import SelfCheck
from zero3_ckpt._step import Phase
from zero3_ckpt._switches import UNEVEN_RANKS
from zero3_ckpt._weights import AVAILABLE, NOT_AVAILABLE, Weight, in_batches, missing, size_of

_exchanges: dict[tuple[int, ...], Exchange] = {}


def connect(engine: engines.Engine) -> Exchange:
    """Raises, with the engine untouched, unless it can train uneven ranks and all ranks have asked for that."""
    parameter = next(engine.module.parameters())
    if parameter.ds_zero_param_process_group is not None or parameter.nvme_swapper is not None:
        raise Zero3CkptError(
            f"{UNEVEN_RANKS}=1 does not work with hpZ or with parameters on NVMe, because what a rank has at hand "
            "there depends on the modules that it called. Remove zero_hpz_partition_size, or offload to the CPU."
        )
    ranks = tuple(dist.get_process_group_ranks(engines.process_group(engine)))
    if ranks not in _exchanges or _exchanges[ranks].failure is not None:
        _exchanges[ranks] = Exchange(list(ranks))
    return _exchanges[ranks]


class UnevenTransport(Gatherer):
    """Asks the other ranks before it gathers or reduces, and serves what they ask for."""

    def __init__(self, exchange: Exchange, self_check: SelfCheck, block_size: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.exchange, self._block_size = exchange, block_size
        self._self_check = self_check
        self._has_served = False  # It has gathered since the last evaluation.
        self.reducer: Reducer | None = None
        self.to_reduce: dict[Weight, None] = {}
        self._wanted: set[Weight] = set()

    def start(self, weights: list[Weight]) -> None:
        self._wanted = set(weights)
        try:
            self.exchange.request(self, weights, list(self.to_reduce))
        finally:
            self._wanted = set()

    def gather_exactly(self, weights: Iterable[Weight]) -> None:
        if absent := missing(weights):
            self.start(absent)
            self.wait(absent)
            self.streams.synchronize()

    def reduce(self, weights: list[Weight]) -> None:
        """Reductions travel with the next gather's request, unless a block of gradients is waiting."""
        self.to_reduce.update(dict.fromkeys(weights))
        if size_of(self.to_reduce) > self._block_size:
            self.start([])

    @_torch.housekeeping
    def serve(self, gather: list[Weight], reduce: list[Weight]) -> None:
        if reduce and self.reducer is not None:
            for weight in reduce:
                self.to_reduce.pop(weight, None)
            self.reducer.reduce(reduce)
        # Many ranks may each want another block, and only one block's worth should be here at a time.
        for batch in in_batches(gather, self._block_size):
            self._gather_batch(batch)
            self._has_served = True

    def call_ended(self, is_training: bool) -> None:
        """All ranks are in one round, after which some will return a call's outputs to the user's code."""
        if self._has_served and not (is_training and self.reducer is not None):
            self._has_served = False
            self.wait_for_all()
            # The rounds have made every rank gather the same weights, so the ranks' hashes need no comparing.
            self._self_check.call_ended(has_gathered=False, is_evaluation=True)

    def _gather_batch(self, batch: list[Weight]) -> None:
        for_others = [weight for weight in batch if weight not in self._wanted]
        # Only what is missing can be gathered, so what this rank already has is put aside for the moment.
        self.wait(for_others)
        present = [weight for weight in for_others if weight.parameter.ds_status is AVAILABLE]
        put_aside = {
            weight: (weight.parameter.data, weight.made_on, weight.version, weight.checksums) for weight in present
        }
        for weight in present:
            weight.parameter.ds_status, weight.version = NOT_AVAILABLE, weight.parameter._version
        super().start(batch)
        self.wait(for_others)
        for weight, (data, made_on, version, checksums) in put_aside.items():
            weight.parameter.data, weight.made_on, weight.version = data, made_on, version
            weight.checksums = checksums
        new = [weight for weight in for_others if weight not in put_aside]
        self.drop([weight for weight in new if not weight.parameter.ds_persist])
        if any(weight.parameter.ds_persist for weight in new):
            self.streams.synchronize()  # Any stream may read these, with no call to wait for them.


class UnevenRuntime(Runtime):
    """Adds the points at which this rank waits for the others, and serves them."""

    def __init__(self, undo: ExitStack, model: Any, transport: UnevenTransport, *args: Any) -> None:
        super().__init__(undo, model, transport, *args)
        self._transport, self.exchange = transport, transport.exchange
        self._is_in_backward = False  # From the point BACKWARD_BEGINS to BACKWARD_ENDED.
        self._calls_ended = 0
        undo.callback(self.exchange.join(transport, sorted(self.weights, key=index_of)))
        if callable(getattr(type(model), Patch.GENERATE.method, None)):
            Patch.GENERATE.apply(undo, model, self._generate)
        if self.step is not None:
            transport.reducer, self.step.reduce = self.step.reducer, transport.reduce
            self.step.wait_for_other_ranks = self._finish_backward

    def _return_to_user(self, is_training: bool) -> None:
        # Nothing is kept, so that code which gathers only what is missing asks for the same on every rank.
        self.schedule.pause()
        self.schedule.finish()
        self._calls_ended += 1
        if not self._is_in_backward and not all(weight.parameter.ds_persist for weight in self.weights):
            self.exchange.serve_until(Point.TRAINING_CALL_ENDED if is_training else Point.CALL_ENDED)

    def _leave_failed_forward(self) -> None:
        self.schedule.discard()

    def _check_call(self, is_evaluation: bool) -> None:
        """Ranks end their calls at different times, so the exchange chooses the moment for this."""

    def expect_gradients(self, phase: Phase) -> None:
        """No rank may be asked to reduce sooner, because its loop may yet call zero_grad()."""
        assert self.step is not None
        self.step.begin(phase, reduces_in_any_case=True)
        self.exchange.serve_until(Point.BACKWARD_BEGINS)
        self._is_in_backward = True
        self.self_check.backward_began()

    def stepping(self) -> AbstractContextManager[None]:
        self.exchange.serve_until(Point.STEP)
        return self.exchange.lockstep()

    def abandon(self) -> None:
        super().abandon()
        self._transport.to_reduce.clear()
        self._is_in_backward = False

    def before_user_gather(self, weights: list[Weight]) -> None:
        """DeepSpeed would gather what this rank lacks, and another rank may lack something else."""
        absent = missing(weights)
        self._transport.gather_exactly(absent)
        super().before_user_gather(weights)
        if absent and not (self.running or _torch.in_backward()):
            self.exchange.serve_until(Point.LOOP_ENDED)

    def _finish_backward(self) -> None:
        if self._transport.to_reduce:
            self._transport.start([])
        if self._is_in_backward:
            self.exchange.serve_until(Point.BACKWARD_ENDED)
            self._is_in_backward = False

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls_before = self._calls_ended
        result = generate(*args, **kwargs)
        if self._calls_ended > calls_before:  # With ZeRO's hooks off, generation needs no other rank.
            self.exchange.serve_until(Point.LOOP_ENDED)
        return result
