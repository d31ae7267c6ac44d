"""Ties each parameter to the models that have it, and serves those who gather and partition it by themselves.

Those are GatheredParameters, checkpoint saving and the optimizer. One of their lists may hold the parameters of several
engines, so everything here goes by each parameter's own record.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from deepspeed.runtime.zero.partition_parameters import MultipleAllGatherHandles

from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.param import AVAILABLE, ShardedParam, weight_of
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._errors import Zero3CkptWarning
from zero3_ckpt._patches import patch

ATTACHMENT = "_zero3_ckpt_attachment"  # A parameter has this attribute for as long as a patched model has it.


class Attachment:
    """The states of the models that have one parameter. Owns the wrappers of that parameter's methods."""

    def __init__(self, weight: ShardedParam) -> None:
        self.weight = weight
        self.states: list[ModelState] = []  # If several are running, the first of them serves a read.
        self.undo = ExitStack()


def states_of(parameter: Any) -> Sequence[ModelState]:
    """This is empty for the parameter of an unpatched engine."""
    attachment = getattr(parameter, ATTACHMENT, None)
    return () if attachment is None else attachment.states


def attach(undo: ExitStack, weight: ShardedParam, state: ModelState, is_late: bool = False) -> None:
    """`is_late` means that the weight was added to the state's model afterwards, so its other states go first."""
    attributes = vars(weight.parameter)
    if ATTACHMENT not in attributes:
        attributes[ATTACHMENT] = Attachment(weight)
        weight.accept_version()
        _wrap_methods(attributes[ATTACHMENT].undo, weight.parameter)
    attachment = attributes[ATTACHMENT]
    attachment.states.insert(len(attachment.states) if is_late else 0, state)
    undo.callback(_detach, attachment, state)


def _detach(attachment: Attachment, state: ModelState) -> None:
    attachment.states.remove(state)
    if not attachment.states:
        attachment.undo.close()
        del vars(attachment.weight.parameter)[ATTACHMENT]


def _wrap_methods(undo: ExitStack, parameter: Any) -> None:
    patch(undo, parameter, "parameter.all_gather", partial(_gather, parameter))
    patch(undo, parameter, "parameter.partition", partial(_partition, parameter))


@contextmanager
def through_first(parameters: list[Any]) -> Iterator[None]:
    """GatheredParameters uses its first parameter's methods for all. That one may belong to no patched model."""
    with ExitStack() as undo:
        if any(map(states_of, parameters)) and not states_of(parameters[0]):
            _wrap_methods(undo, parameters[0])
        yield


def gather_coalesced(params: Iterable[Any], safe_mode: bool = False, quantize: bool = False) -> Any:
    """Replaces a guarded parameter's `all_gather_coalesced`, whose assignments to `.data` would count as writes.

    It gathers at once and rounds nothing, so its handle has nothing to wait for. The two options have no effect.
    """
    parameters = sorted(params, key=lambda parameter: parameter.ds_id)  # A set's order differs between ranks.
    if parameters:
        with through_first(parameters):
            parameters[0].all_gather(parameters)
    return MultipleAllGatherHandles([])


def _by_state(parameters: list[Any]) -> dict[ModelState, list[ShardedParam]]:
    """Each weight goes to a state that is busy, or else to its first. An unpatched engine's are left out."""
    found = defaultdict(list)
    for parameter in parameters:
        if states := states_of(parameter):
            found[max(states, key=ModelState.is_busy)].append(weight_of(parameter))
    return found


@outside_modes
def _gather(owner: Any, gather: Callable[..., Any], param_list: Any = None, *args: Any, **kwargs: Any) -> Any:
    parameters = [owner] if param_list is None else list(param_list)
    for state, weights in _by_state(parameters).items():
        if state.step is not None and param_list is state.step.grad_sync.reducer.optimizer.persistent_parameters:
            state.collectives.gather_exactly(weights)  # This follows each step. Stock spends a collective on each.
            return None
        state.before_user_gather(weights)
    return gather(parameters, *args, **kwargs)


@outside_modes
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
    by_state = _by_state(parameters)
    needed = set()
    released = []
    for state, weights in by_state.items():
        state.gatherer.wait(weights)
        for weight in weights:
            if weight.parameter.ds_status is not AVAILABLE:
                weight.user_gather_ended()
            elif weight.holders or (weight.parameter.ds_persist and state.is_busy()):
                weight.user_gather_ended()
                needed.add(id(weight.parameter))
                if has_been_updated:
                    weight.write_back()
            else:
                released.append(weight)
                _before_release(weight, has_been_updated)
    if idle := [parameter for parameter in parameters if id(parameter) not in needed]:
        partition(idle, hierarchy, has_been_updated, **kwargs)
    for weight in released:
        weight.partitioned_in_deepspeed(was_stored=has_been_updated)
    if has_been_updated:
        for state in by_state:
            state.streams.synchronize()


def _before_release(weight: ShardedParam, has_been_updated: bool) -> None:
    if has_been_updated:
        weight.update_masters()
        return
    weight.swap_in()
    if weight.parameter._version != weight.version and weight.differs_from_shard():
        warnings.warn(
            "Your code changed a weight in place inside a GatheredParameters that has no modifier_rank. That change is "
            "lost. Pass modifier_rank=0, or make the change on every rank without GatheredParameters.",
            Zero3CkptWarning,
            stacklevel=1,
        )
    weight.accept_version()
