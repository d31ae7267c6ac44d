"""Serves those who gather and partition by themselves: GatheredParameters, checkpoint saving and the optimizer."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines
from zero3_ckpt._deepspeed.parameters import AVAILABLE, NOT_AVAILABLE, Parameters
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._deepspeed.streams import Streams
from zero3_ckpt._lifetime.forward import ForwardCalls
from zero3_ckpt._weights import Weight


class UserGathers:
    def __init__(
        self, undo: ExitStack, offload: engines.Offload, parameters: Parameters, streams: Streams, calls: ForwardCalls
    ) -> None:
        self._offload, self._parameters, self._streams, self._calls = offload, parameters, streams, calls
        self._gathered: set[Weight] = set()
        self._is_releasing_all = False
        for weight in parameters.all:
            Patch.GATHER.apply(undo, weight.parameter, partial(self._gather, weight))
            Patch.PARTITION.apply(undo, weight.parameter, partial(self._partition, weight))
        Patch.RELEASE_ALL.apply(undo, offload, self._release_all)

    def expire(self) -> None:
        """Stock frees a weight after its module's next use. Here one that is never partitioned lasts until backward."""
        for weight in self._gathered:
            weight.gathered_by_user = False
        self._gathered.clear()

    @torch.compiler.disable
    def _gather(self, owner: Weight, gather: Callable[..., Any], param_list: Any = None, *args: Any, **kw: Any) -> Any:
        parameters, weights = self._parameters, self._parameters.named_by(owner, param_list)
        missing = parameters.missing(weights)
        if len(missing) < len(weights):
            # DeepSpeed would pass over a weight that is in flight, and leave it empty.
            present = [weight for weight in weights if weight.parameter.ds_status is not NOT_AVAILABLE]
            parameters.wait(present)
            if parameters.swap_buffers is not None:
                parameters.swap_buffers.restore(weight.parameter for weight in present)
        if param_list is self._offload.persistent_parameters:
            # This follows each step, where stock spends one collective on each.
            if not (left := parameters.gather_in_batches(missing)):
                return None
            param_list = [weight.parameter for weight in left]
        else:
            sharded = [weight for weight in weights if not weight.persistent]
            self._gathered.update(sharded)
            for weight in sharded:
                weight.gathered_by_user = True
            self._calls.note_gathered_by_user(sharded)
        return gather(param_list, *args, **kw)

    @torch.compiler.disable
    def _partition(
        self,
        owner: Weight,
        partition: Callable[..., Any],
        param_list: Any = None,
        hierarchy: int = 0,
        has_been_updated: bool = False,
        **kwargs: Any,
    ) -> None:
        """Leaves gathered what a running call needs. Stock refuses to partition that."""
        weights = self._parameters.named_by(owner, param_list)
        self._gathered.difference_update(weights)
        is_running = (bool(self._calls.running) or _torch.in_backward()) and not self._is_releasing_all
        needed = {}
        for weight in weights:
            weight.gathered_by_user = False
            if weight.holders or (is_running and weight.persistent and weight.parameter.ds_status is AVAILABLE):
                needed[weight] = set(weight.holders)
            elif weight.persistent:
                self._parameters.may_lack_persistent = True
        if not has_been_updated:
            if idle := [weight.parameter for weight in weights if weight not in needed]:
                partition(idle, hierarchy, False, **kwargs)
            return
        for weight in needed:
            weight.holders.clear()
        partition(param_list, hierarchy, True, **kwargs)
        self._streams.synchronize()
        for weight, holders in needed.items():
            self._parameters.gather_now([weight])
            weight.holders.update(holders)

    def _release_all(self, release_all: Callable[[], None]) -> None:
        parameters = self._parameters
        parameters.wait_for_all()
        self.expire()
        parameters.may_lack_persistent = True
        if parameters.drop_all():
            return  # DeepSpeed would walk the whole model three times to do the same.
        self._is_releasing_all = True
        try:
            release_all()
        finally:
            self._is_releasing_all = False
