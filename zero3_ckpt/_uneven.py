"""Trains ranks that call different modules, by sending every collective through an exchange.

See [Note: uneven ranks]. The schedule runs on each rank as ever. Its gathers and reductions become requests here.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.buckets import Buckets
from zero3_ckpt._deepspeed.parameters import NOT_AVAILABLE, Parameters
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._lifetime.records import Call
from zero3_ckpt._schedule.exchange import Exchange, Point
from zero3_ckpt._switches import UNEVEN_RANKS
from zero3_ckpt._weights import Weight
from zero3_ckpt._wrapping import wrap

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


class UnevenRanks:
    def __init__(
        self,
        undo: ExitStack,
        exchange: Exchange,
        offload: engines.Offload,
        parameters: Parameters,
        block_size: int,
        running: list[Call],
    ) -> None:
        self.exchange, self._parameters = exchange, parameters
        self._block_size, self._running = block_size, running
        self._wanted: set[Weight] = set()
        self._to_reduce: dict[Weight, None] = {}
        self._is_in_backward = False  # From the point BACKWARD_BEGINS to BACKWARD_ENDED.
        self._calls_ended = 0
        self._gather = parameters.gather
        self._add_to_bucket: Callable[[list[Weight]], None] = lambda weights: None
        undo.callback(exchange.join(self, sorted(parameters.all, key=lambda weight: weight.index)))
        wrap(undo, parameters, "gather", lambda _, weights: self._request(weights))
        wrap(undo, parameters, "ensure_persistent", self._ensure_persistent)
        for weight in parameters.all:
            Patch.GATHER.apply(undo, weight.parameter, partial(self._gather_for_user, weight))
        if callable(getattr(type(offload.module), Patch.GENERATE.method, None)):
            Patch.GENERATE.apply(undo, offload.module, self._generate)

    def route_reductions(self, undo: ExitStack, optimizer: engines.Optimizer, buckets: Buckets) -> None:
        """Every rank puts the same gradients into its bucket, so DeepSpeed flushes all buckets at the same time."""
        self._add_to_bucket = buckets.add
        wrap(undo, buckets, "add", lambda _, weights: self._queue_reduction(weights))
        Patch.EPILOGUE.apply(undo, optimizer, self._epilogue)

    # The points at which this rank waits for the others

    def call_ended(self, is_training: bool) -> None:
        self._calls_ended += 1
        if not self._is_in_backward and not all(weight.persistent for weight in self._parameters.all):
            self.exchange.serve_until(Point.TRAINING_CALL_ENDED if is_training else Point.CALL_ENDED)

    def backward_begins(self) -> None:
        """No rank may be asked to reduce sooner, because its loop may yet call zero_grad()."""
        self.exchange.serve_until(Point.BACKWARD_BEGINS)
        self._is_in_backward = True

    def before_step(self) -> None:
        self.exchange.serve_until(Point.STEP)

    def abandon(self) -> None:
        self._to_reduce.clear()
        self._is_in_backward = False

    def _epilogue(self, epilogue: Callable[[], None]) -> None:
        if self._to_reduce:
            self._request([])
        if self._is_in_backward:
            self.exchange.serve_until(Point.BACKWARD_ENDED)
            self._is_in_backward = False
        epilogue()

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls_before = self._calls_ended
        result = generate(*args, **kwargs)
        if self._calls_ended > calls_before:  # With ZeRO's hooks off, generation needs no other rank.
            self.exchange.serve_until(Point.LOOP_ENDED)
        return result

    # This rank's requests

    def _request(self, weights: list[Weight]) -> None:
        self._wanted = set(weights)
        try:
            self.exchange.request(weights, list(self._to_reduce))
        finally:
            self._wanted = set()

    def _queue_reduction(self, weights: list[Weight]) -> None:
        """Reductions travel with the next gather's request, unless a block of gradients is waiting."""
        self._to_reduce.update(dict.fromkeys(weights))
        if sum(weight.size for weight in self._to_reduce) > self._block_size:
            self._request([])

    def _gather_and_wait(self, weights: list[Weight]) -> bool:
        if missing := self._parameters.missing(weights):
            self._request(missing)
            self._parameters.wait_on_every_stream(missing)
        return bool(missing)

    def _ensure_persistent(self, ensure: Callable[[], None]) -> None:
        if self._parameters.may_lack_persistent:
            self._gather_and_wait([weight for weight in self._parameters.all if weight.persistent])
        ensure()

    def _gather_for_user(
        self, owner: Weight, gather: Callable[..., Any], param_list: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """DeepSpeed would gather what this rank lacks, and another rank may lack something else."""
        weights = self._parameters.named_by(owner, param_list)
        if self._gather_and_wait(weights) and not (self._running or _torch.in_backward()):
            self.exchange.serve_until(Point.LOOP_ENDED)
        return gather(param_list, *args, **kwargs)

    # All ranks' requests

    def serve(self, gather: list[Weight], reduce: list[Weight]) -> None:
        with _torch.ordinary_tensors(), torch.no_grad():
            for weight in reduce:
                self._to_reduce.pop(weight, None)
            self._add_to_bucket(reduce)
            for batch in self._batches(gather):
                self._gather_batch(batch)

    def _batches(self, weights: list[Weight]) -> Iterator[list[Weight]]:
        """Many ranks may each want another block, and only one block's worth should be here at a time."""
        batch: list[Weight] = []
        size = 0
        for weight in weights:
            if batch and size + weight.size > self._block_size:
                yield batch
                batch, size = [], 0
            batch.append(weight)
            size += weight.size
        if batch:
            yield batch

    def _gather_batch(self, batch: list[Weight]) -> None:
        parameters = self._parameters
        for_others = [weight for weight in batch if weight not in self._wanted]
        # DeepSpeed gathers only what is missing, so what this rank already has is put aside for the moment.
        present = [weight for weight in for_others if weight.parameter.ds_status is not NOT_AVAILABLE]
        parameters.wait(present)
        put_aside = {weight: weight.parameter.data for weight in present}
        for weight in present:
            weight.parameter.ds_status = NOT_AVAILABLE
        self._gather(batch)
        if any(weight.persistent for weight in for_others):
            parameters.wait_on_every_stream(for_others)
        parameters.wait(for_others)
        for weight in for_others:
            if weight in put_aside:
                weight.parameter.data = put_aside[weight]
            elif not weight.persistent:
                parameters.drop_data(weight.parameter)
