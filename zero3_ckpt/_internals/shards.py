"""Gathers and releases parameters through DeepSpeed's coordinator, with a hold for each user.

The coordinator marks a parameter with the id of the module that fetched it, so two calls of
one module share one mark. Here each has a `Hold` of its own in the same set.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus, register_external_parameter
from torch import nn

from zero3_ckpt._calls import Hold
from zero3_ckpt._internals import trace, zero
from zero3_ckpt._internals.trace import PRIVATE
from zero3_ckpt._wrapping import wrap

Parameter = Any  # an nn.Parameter with DeepSpeed's attributes
_BATCH_ELEMENTS = 2**24  # a batch is gathered into a buffer and then copied out


class StandIn(nn.Module):
    """The coordinator fetches modules. This is the module for one parameter read from outside its own."""

    def __init__(self, parameter: Parameter) -> None:
        super().__init__()
        self.ds_id = -2 - parameter.ds_id
        self.ds_recompute_parameters: set[Parameter] = set()
        register_external_parameter(self, parameter)


def missing_attributes(offload: zero.Offload) -> list[str]:
    coordinator, parameter = offload.get_param_coordinator(), next(offload.module.parameters())
    wanted = [(coordinator, name) for name in (PRIVATE + "inflight_param_registry", *trace.ATTRIBUTES)]
    wanted += [(coordinator, "fast_sharding_for_leaf_module"), (offload, "persistent_parameters")]
    wanted += [(parameter, name) for name in ("ds_active_sub_modules", "ds_persist", "ds_status", "is_external_param")]
    return [name for owner, name in wanted if not hasattr(owner, name)]


def _outside_inference_mode() -> AbstractContextManager[Any]:
    """What is gathered during evaluation may stay for training, which refuses inference tensors."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def _gather_in_batches(parameters: list[Parameter]) -> None:
    """Leaves out those that this would round or read from a stale copy: under autocast, hpZ and quantization."""
    batches: dict[tuple[int, Any], list[Parameter]] = {}
    elements = 0
    for p in parameters:
        is_exact = p.ds_tensor.dtype == p.dtype == getattr(p, "comm_dtype", p.dtype)
        is_plain = p.ds_secondary_tensor is None and p.nvme_swapper is None
        if p.ds_status is ZeroParamStatus.NOT_AVAILABLE and is_exact and is_plain:
            elements += p.ds_numel
            batches.setdefault((elements // _BATCH_ELEMENTS, p.dtype), []).append(p)
    for batch in batches.values():
        batch[0].all_gather_coalesced(batch).wait()


class Shards:
    def __init__(self, undo: ExitStack, offload: zero.Offload) -> None:
        self._offload = offload
        self._coordinator = offload.get_param_coordinator()
        self._in_flight = getattr(self._coordinator, PRIVATE + "inflight_param_registry")
        # From 0.19.3, the latest entry inherits recomputed frozen weights. Kept empty, so that none does.
        self._in_backward = getattr(self._coordinator, PRIVATE + "active_backward_submodules", {})
        self._stand_ins: dict[Parameter, StandIn] = {}
        self.trace = trace.Trace(self._coordinator)
        for parameter in offload.module.parameters():
            wrap(undo, parameter, "all_gather", partial(self._gather_for_user, parameter))
            wrap(undo, parameter, "partition", partial(self._partition_for_user, parameter))

    @staticmethod
    def parameters_of(unit: Any) -> list[Parameter]:
        """Never cached: external parameters appear in mid-forward."""
        own = unit.parameters() if vars(unit).get("_z3_leaf") else unit._parameters.values()
        return [p for p in own if p is not None] + list(unit._external_params.values())

    @staticmethod
    def holders(parameter: Parameter) -> set[Any]:
        return parameter.ds_active_sub_modules

    @staticmethod
    def is_gathered(parameter: Parameter) -> bool:
        return parameter.ds_status is ZeroParamStatus.AVAILABLE

    def stand_in(self, parameter: Parameter) -> nn.Module:
        if parameter not in self._stand_ins:
            self._stand_ins[parameter] = StandIn(parameter)
        return self._stand_ins[parameter]

    def start_prefetch(self) -> None:
        """Stock fetches every module, and so begins to prefetch at the root's start."""
        if not self.parameters_of(self._offload.module):
            self._fetch(self._offload.module, [], for_backward=False)

    def acquire(self, hold: Hold) -> None:
        unit: Any = hold.unit
        parameters: list[Parameter] = hold.parameters
        if all(p.ds_active_sub_modules for p in parameters):
            pass
        elif self._is_resident(parameters):
            if not isinstance(unit, StandIn):  # on stock, one rank alone may read a persistent parameter
                self.trace.note(unit)
            for parameter in parameters:
                if parameter.ds_status is not ZeroParamStatus.AVAILABLE:
                    with _outside_inference_mode():
                        parameter.all_gather()
        else:
            self.trace.leave_space()
            is_ready = all(self.is_gathered(p) and p not in self._in_flight for p in parameters)
            if not (is_ready and self.trace.skip_fetch(unit)):
                self._fetch(unit, parameters, hold.for_backward)
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(hold)

    def release(self, hold: Hold) -> None:
        unit: Any = hold.unit
        parameters: list[Parameter] = hold.parameters
        for parameter in parameters:
            parameter.ds_active_sub_modules.discard(hold)
        held = [bool(p.ds_active_sub_modules) for p in parameters]
        if all(held) or self._is_resident(parameters) or self.trace.keeps(unit, parameters):
            return
        release = self._offload.post_sub_module_forward_function
        if hold.for_backward:
            release = self._offload.post_sub_module_backward_function
            self._in_backward[unit.ds_id] = unit
        self._release(release, unit, any(held))
        self._in_backward.clear()

    def hand_over(self, module: nn.Module, stock_hook: Callable[..., Any], returned: list[Any]) -> None:
        """Lets DeepSpeed's own hook pass the parameters that a module returns on to its caller."""
        if not all(getattr(tensor, "ds_param_alias", tensor).is_external_param for tensor in returned):
            self.trace.forget()  # it cannot take a module whose parameters have changed
        self._release(lambda unit: stock_hook(unit, (), returned), module, held=True)
        zero.module_stack().append(module)  # that hook took it off

    @staticmethod
    def weights_changed() -> None:
        """Gathers run on a stream that does not wait for the step. Stock waits only if a parameter is persistent."""
        get_accelerator().synchronize()

    def release_unheld(self) -> None:
        """After a failure: what was prefetched or kept for reuse will not be used."""
        self._coordinator._clean_inflight_param_registry()
        for parameter in self._offload.module.parameters():
            if zero.is_sharded(parameter) and not parameter.ds_persist:
                getattr(self._coordinator, PRIVATE + "release_param")(parameter)

    @staticmethod
    def _is_resident(parameters: list[Parameter]) -> bool:
        """Persistent parameters stay gathered, so the coordinator has no work to do for them."""
        return all(p.ds_persist and p.nvme_swapper is None for p in parameters)

    def _fetch(self, unit: Any, parameters: list[Parameter], for_backward: bool) -> None:
        stack = zero.module_stack()
        depth = len(stack)
        try:
            with _outside_inference_mode():
                if for_backward:
                    self._offload.pre_sub_module_backward_function(unit)
                else:
                    self._offload.pre_sub_module_forward_function(unit)
        finally:
            del stack[depth:]
            self._in_backward.clear()
            for parameter in parameters:
                parameter.ds_active_sub_modules.discard(unit.ds_id)

    def _release(self, release: Callable[[nn.Module], Any], unit: nn.Module, held: bool) -> None:
        # Fast sharding overwrites a leaf module's data whether or not it is held.
        fast = self._coordinator.fast_sharding_for_leaf_module
        self._coordinator.fast_sharding_for_leaf_module = fast and not held
        try:
            release(unit)
        finally:
            self._coordinator.fast_sharding_for_leaf_module = fast

    def _gather_for_user(
        self, owner: Parameter, gather: Callable[..., Any], param_list: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Prefetch now runs across engine calls, and `all_gather` would pass over what is in flight."""
        prefetched = [self._in_flight.pop(p) for p in param_list or [owner] if p in self._in_flight]
        for handle in prefetched:
            handle.wait()
        if are_persistent := param_list is self._offload.persistent_parameters:
            _gather_in_batches(param_list)  # after each step, where stock spends one collective on each
        if prefetched or are_persistent:
            get_accelerator().synchronize()  # as `gather` does, unless it finds nothing left to do
        return gather(param_list, *args, **kwargs)

    def _partition_for_user(
        self, owner: Parameter, partition: Callable[..., Any], param_list: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Lets `GatheredParameters` end while a call holds its parameters, which stock would refuse."""
        lifted = [
            (parameter, holder)
            for parameter in param_list or [owner]
            for holder in parameter.ds_active_sub_modules
            if isinstance(holder, Hold)
        ]
        for parameter, hold in lifted:
            parameter.ds_active_sub_modules.discard(hold)
        partition(param_list, *args, **kwargs)
        for parameter, hold in lifted:
            if not hold.yields:
                parameter.all_gather()
                parameter.ds_active_sub_modules.add(hold)
