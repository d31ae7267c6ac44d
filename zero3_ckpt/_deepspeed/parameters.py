"""Gathers and frees parameters with DeepSpeed's primitives, when the schedule says so."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import nn

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import copy_out, engines
from zero3_ckpt._deepspeed.nvme import SwapBuffers
from zero3_ckpt._deepspeed.patches import COORDINATOR_PRIVATE
from zero3_ckpt._deepspeed.streams import Streams
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._schedule.digest import Collective, Digest
from zero3_ckpt._weights import Weight

AVAILABLE, IN_FLIGHT, NOT_AVAILABLE = ZeroParamStatus.AVAILABLE, ZeroParamStatus.INFLIGHT, ZeroParamStatus.NOT_AVAILABLE
_PERSISTENT_BATCH = 2**24  # A batch of this many elements is gathered into a buffer and then copied out.


class Parameters:
    def __init__(self, offload: engines.Offload, streams: Streams, digest: Digest) -> None:
        self._model, self._streams, self._digest = offload.module, streams, digest
        self._coordinator = offload.get_param_coordinator()
        # DeepSpeed's own registry of handles, which every engine on this model shares.
        self.in_flight: dict[Any, Any] = engines.in_flight(offload).data
        self._by_id: dict[int, Weight] = {}
        self.all = [self._add(p, name) for name, p in self._model.named_parameters() if engines.is_sharded(p)]
        swapper = next((w.parameter.nvme_swapper for w in self.all if w.parameter.nvme_swapper is not None), None)
        self.swap_buffers = None if swapper is None else SwapBuffers(swapper)
        self.may_lack_persistent = True

    def weight_of(self, parameter: Any) -> Weight:
        try:
            return self._by_id[id(parameter)]
        except KeyError:
            named = self._model.named_parameters()
            name = next((name for name, other in named if other is parameter), "an external parameter")
            if not engines.is_sharded(parameter):
                raise Zero3CkptError(
                    f"{name} was replaced or added after deepspeed.initialize, so ZeRO-3 neither shards nor trains "
                    "it. Create it before initialize. To change a weight's values, copy into it inside "
                    "deepspeed.zero.GatheredParameters(weight, modifier_rank=0)."
                ) from None
            return self._add(parameter, name)

    def of_call(self, module: Any) -> list[Weight]:
        """The weights that a call has to hold. They are never cached, because modules gain and swap parameters."""
        own = module.parameters() if module.__dict__.get("_z3_leaf") else dict.values(module._parameters)
        if external := module._external_params:
            own = {id(p): p for p in (*own, *external.values())}.values()
        if not own:
            return []
        weights = [self.weight_of(parameter) for parameter in own if parameter is not None]
        return [weight for weight in weights if weight.reduced_by_call or not weight.parameter.ds_persist]

    def named_by(self, owner: Weight, param_list: Any) -> list[Weight]:
        """The weights that `owner.all_gather(param_list)` or `owner.partition(param_list)` acts on."""
        return [owner] if param_list is None else [self.weight_of(parameter) for parameter in param_list]

    def in_module(self, module: nn.Module) -> list[Weight]:
        return [self.weight_of(parameter) for parameter in module.parameters() if engines.is_sharded(parameter)]

    @staticmethod
    def missing(weights: Iterable[Weight]) -> list[Weight]:
        return [weight for weight in weights if weight.parameter.ds_status is NOT_AVAILABLE]

    def read_ahead(self, weights: list[Weight]) -> list[Weight]:
        return weights if self.swap_buffers is None else self.swap_buffers.read_ahead(weights)

    def gather(self, weights: list[Weight]) -> None:
        """Starts one all-gather, or one for each kind where dtypes, quantization or hpZ copies differ."""
        weights = sorted(weights, key=lambda weight: weight.index)
        self._digest.note(Collective.ALL_GATHER, [weight.index for weight in weights])
        self._streams.limit_queued_gathers()
        start_all_gather = getattr(self._coordinator, COORDINATOR_PRIVATE + "all_gather_params")
        try:
            with _torch.ordinary_tensors(), torch.no_grad():
                start_all_gather([weight.parameter for weight in weights], not _torch.in_backward())
        except BaseException:
            # DeepSpeed marks them as in flight before it allocates, so running out of memory would leave them so.
            for weight in weights:
                if weight.parameter not in self.in_flight:
                    self.drop_data(weight.parameter)
            raise
        if self.swap_buffers is not None:
            self.swap_buffers.gather_started(weights)

    def wait(self, weights: Sequence[Weight]) -> None:
        """Makes weights that are gathered or in flight ready for the current stream."""
        for weight in weights:
            if weight.parameter.ds_status is IN_FLIGHT:
                self._finish_gather(weight.parameter)
        if self._streams.exist:
            self._streams.wait_for_gathers()
            self._streams.mark_in_use([weight.parameter for weight in weights])

    def wait_on_every_stream(self, weights: Sequence[Weight]) -> None:
        """This is for weights that will be read with no call to wait for them."""
        self.wait(weights)
        self._streams.synchronize()

    def wait_for_all(self) -> None:
        if self.in_flight:
            self.wait([self.weight_of(parameter) for parameter in self.in_flight])
        if self.swap_buffers is not None:
            self.swap_buffers.drop_unused()

    def free(self, weights: list[Weight]) -> None:
        with _torch.ordinary_tensors():
            for weight in weights:
                parameter = weight.parameter
                if parameter.ds_status is IN_FLIGHT:
                    self.wait([weight])
                if parameter.ds_status is not AVAILABLE or parameter.is_external_param:
                    continue
                if parameter.ds_zero_param_process_group is not None:
                    self.wait([weight])
                    parameter.partition()  # Under hpZ this also keeps a second, larger shard.
                else:
                    self.drop_data(parameter)

    def drop_all(self) -> bool:
        """Returns False, with nothing done, where partitioning has more to do than that: under hpZ or NVMe."""
        if self.swap_buffers is not None or self.all[0].parameter.ds_zero_param_process_group is not None:
            return False
        for weight in self._by_id.values():
            weight.holders.clear()
            if weight.parameter.ds_status is AVAILABLE:
                self.drop_data(weight.parameter)
        return True

    def drop_data(self, parameter: Any) -> None:
        """What `partition` comes to for a parameter that has its shard, without its logging and memory probes."""
        if self._streams.exist:
            self._streams.mark_in_use([parameter])
        parameter.data = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
        parameter.ds_status = NOT_AVAILABLE

    def ensure_persistent(self) -> None:
        """Gathers the persistent parameters that are missing, as they are at first and after GatheredParameters."""
        if self.may_lack_persistent:
            self.may_lack_persistent = False
            if missing := self.missing([weight for weight in self.all if weight.parameter.ds_persist]):
                with _torch.ordinary_tensors():
                    for weight in self.gather_in_batches(missing):
                        weight.parameter.all_gather()
                        if self.swap_buffers is not None:
                            self.swap_buffers.release([weight.parameter])

    def gather_in_batches(self, weights: list[Weight]) -> list[Weight]:
        """Returns those that a batch would round or read from a stale copy: under autocast, hpZ and quantization."""
        batches: dict[tuple[int, Any], list[Weight]] = {}
        left, elements = [], 0
        for weight in weights:
            p = weight.parameter
            is_exact = p.ds_tensor.dtype == p.dtype == getattr(p, "comm_dtype", p.dtype)
            if is_exact and p.ds_secondary_tensor is None and p.nvme_swapper is None:
                elements += weight.size
                batches.setdefault((elements // _PERSISTENT_BATCH, p.dtype), []).append(weight)
            else:
                left.append(weight)
        for batch in batches.values():
            self.gather_now(batch)
        if batches:
            self._streams.synchronize()  # Any stream may read these, with no call to wait for them.
        return left

    def gather_now(self, weights: list[Weight]) -> None:
        """Gathers on the current stream, which is ordered after the optimizer's update."""
        self._digest.note(Collective.ALL_GATHER, [weight.index for weight in weights])
        parameters = [weight.parameter for weight in weights]
        with torch.no_grad():
            copy_out.finish(parameters[0].all_gather_coalesced(parameters))

    def _finish_gather(self, parameter: Any) -> None:
        handle = self.in_flight[parameter]
        with _torch.ordinary_tensors(), torch.no_grad(), self._streams.finishing_gather():
            copy_out.finish(handle)
        arrived = [other for other, its_handle in self.in_flight.items() if its_handle is handle]
        for other in arrived:
            del self.in_flight[other]
        if self.swap_buffers is not None:
            self.swap_buffers.release(arrived)

    def _add(self, parameter: Any, name: str) -> Weight:
        weight = Weight(parameter, name, parameter.ds_id, parameter.ds_numel, parameter.ds_active_sub_modules)
        self._by_id[id(parameter)] = weight
        return weight
