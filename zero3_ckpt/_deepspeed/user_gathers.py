"""Serves those who gather and partition by themselves: GatheredParameters, checkpoint saving and the optimizer.

One list may hold the parameters of several engines. So everything here goes by each parameter's own record.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from deepspeed.runtime.zero.partition_parameters import GatheredParameters

from zero3_ckpt import _torch
from zero3_ckpt._comm import nvme, shards
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._weights import AVAILABLE, RECORD, STORED_VERSION, Weight
from zero3_ckpt._wrapping import Shared, wrap_in_class

_WITHOUT_MODIFIER = "inside a GatheredParameters that has no modifier_rank"


def adopt(undo: ExitStack, weight: Weight, runtime: Any, is_late: bool = False) -> None:
    """Adds a runtime to those of the weight. The first one wraps the parameter's methods for all.

    `is_late` means that the weight was attached to the runtime's model afterwards, so its other runtimes go first.
    """

    def leave() -> None:
        weight.runtimes.remove(runtime)
        if not weight.runtimes:
            weight.unwrap.close()
            weight.parameter.__dict__.pop(STORED_VERSION, None)

    weight.runtimes.insert(0 if is_late else len(weight.runtimes), runtime)
    undo.callback(leave)
    if len(weight.runtimes) == 1:
        weight.version = weight.parameter.__dict__.pop(STORED_VERSION, weight.parameter._version)
        _wrap_methods(weight.unwrap, weight.parameter)
        _MIXED_LISTS.share(weight.unwrap)


def _wrap_methods(undo: ExitStack, parameter: Any) -> None:
    Patch.GATHER.apply(undo, parameter, partial(_gather, parameter))
    Patch.PARTITION.apply(undo, parameter, partial(_partition, parameter))


def _through_first_parameter(method: Callable[..., Any], context: Any, *args: Any) -> Any:
    """GatheredParameters uses its first parameter's methods for all. That one may belong to no patched model."""
    with ExitStack() as undo:
        if context.enabled and not _by_runtime(context.params[:1]) and _by_runtime(context.params):
            _wrap_methods(undo, context.params[0])
        return method(*args)


def _wrap_gathered_parameters(undo: ExitStack) -> None:
    for name in ("__enter__", "__exit__"):
        wrap_in_class(undo, GatheredParameters, name, _through_first_parameter)


_MIXED_LISTS = Shared(_wrap_gathered_parameters)


def _by_runtime(parameters: list[Any]) -> dict[Any, list[Weight]]:
    """A stock engine's parameters are left out."""
    found = defaultdict(list)
    for parameter in parameters:
        if (weight := parameter.__dict__.get(RECORD)) is not None and weight.runtimes:
            found[next((r for r in weight.runtimes[::-1] if r.is_busy()), weight.runtimes[-1])].append(weight)
    return found


@_torch.housekeeping
def _gather(owner: Any, gather: Callable[..., Any], param_list: Any = None, *args: Any, **kwargs: Any) -> Any:
    parameters = [owner] if param_list is None else list(param_list)
    for runtime, weights in _by_runtime(parameters).items():
        if param_list is runtime.persistent_parameters:
            runtime.gatherer.gather_exactly(weights)  # This follows each step. Stock spends a collective on each.
            return None
        runtime.before_user_gather(weights)
    return gather(parameters, *args, **kwargs)


@_torch.housekeeping
def _partition(
    owner: Any,
    partition: Callable[..., Any],
    param_list: Any = None,
    hierarchy: int = 0,
    has_been_updated: bool = False,
    **kwargs: Any,
) -> None:
    """Leaves gathered what a running call needs. Stock refuses to partition that."""
    parameters = [owner] if param_list is None else list(param_list)
    runtimes, needed, released = _by_runtime(parameters), set(), []
    for runtime, weights in runtimes.items():
        runtime.gatherer.wait(weights)
        for weight in weights:
            weight.gathered_by_user = False
            if weight.parameter.ds_status is not AVAILABLE:
                continue
            if weight.holders or (weight.parameter.ds_persist and runtime.is_busy()):
                needed.add(id(weight.parameter))
                if has_been_updated:
                    shards.store(weight)
                continue
            released.append(weight)
            if has_been_updated:
                shards.update_masters(weight)
                continue
            nvme.read_back([weight])
            if weight.parameter._version != weight.version and not shards.differs_from_shard(weight):
                weight.version = weight.parameter._version  # The user's code has put the values back.
    if idle := [parameter for parameter in parameters if id(parameter) not in needed]:
        partition(idle, hierarchy, has_been_updated, **kwargs)
    for weight in released:
        weight.made_on = None
        weight.has_unstored_edit = False
        if has_been_updated:
            weight.version = weight.parameter._version
    for runtime in runtimes if has_been_updated else ():
        runtime.streams.synchronize()
    shards.warn_of_lost_writes(released, _WITHOUT_MODIFIER)
