"""Keeps the optimizer's parameter groups as the user made them.

DeepSpeed takes the parameters out, and deletes each empty group, although a scheduler has one rate for every group.
Older releases also skip a wholly frozen group when they number the others, and so train those with a neighbour's
options. Checkpoints keep DeepSpeed's own layout, so that stock DeepSpeed can load them.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from deepspeed import DeepSpeedEngine

from zero3_ckpt._compat.engines import Engine, Parameter, torch_optimizers
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._optimizer.flat_state import BEHIND, Lag
from zero3_ckpt._optimizer.members import Member
from zero3_ckpt._patches import patch

_RECORD = "_zero3_ckpt_given_groups"  # The engine's attribute that holds its `GivenGroups`.
_in_use: weakref.WeakSet[Any] = weakref.WeakSet()  # The optimizers of live engines.


@dataclass
class GivenGroups:
    """What the optimizer held before DeepSpeed took it apart. The engine's constructor fills it, for `attach`."""

    empty: dict[int, dict[str, Any]] = field(default_factory=dict)  # The empty groups, by their index.
    members: list[list[Parameter]] = field(default_factory=list)  # The parameters of each of the others.


def record_given_groups(undo: ExitStack) -> None:
    """Makes every new ZeRO-3 engine keep a record of its optimizer's groups."""
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine._configure_optimizer", _record_empty_groups)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine._configure_zero_optimizer", _record_members)


def given_groups(engine: Engine) -> GivenGroups:
    return engine.__dict__.setdefault(_RECORD, GivenGroups())


def refuse_if_in_use(optimizer: Any) -> None:
    if optimizer in _in_use:
        raise Zero3CkptError(
            "This optimizer belongs to an earlier engine, which has sharded its state. Make a new one for each call of "
            "deepspeed.initialize. To keep the state, save a checkpoint with that engine, and load it with the new one."
        )


def _record_empty_groups(configure: Callable[..., Any], engine: Engine, *args: Any, **kwargs: Any) -> Any:
    groups = getattr(engine.client_optimizer, "param_groups", [])  # It may also be None, or a function.
    if engine.zero_optimization_partition_weights():
        given_groups(engine).empty = {index: group for index, group in enumerate(groups) if not group["params"]}
    return configure(*args, **kwargs)


def _record_members(configure: Callable[..., Any], engine: Engine, optimizer: Any) -> Any:
    if optimizer is not None and engine.zero_optimization_partition_weights():
        given_groups(engine).members = [list(group["params"]) for group in optimizer.param_groups]
    return configure(optimizer)


@contextmanager
def with_members(optimizer: Any, members: list[list[Any]]) -> Iterator[None]:
    """Gives each group these parameters for the moment. A load may replace the groups meanwhile."""
    before = [group["params"] for group in optimizer.param_groups]
    _fill(optimizer, members)
    try:
        yield
    finally:
        _fill(optimizer, before)


def _fill(optimizer: Any, members: list[list[Any]]) -> None:
    for group, parameters in zip(optimizer.param_groups, members, strict=False):
        group["params"] = parameters


class GroupLayout:
    """Gives one engine's optimizer the user's groups and parameters, except while DeepSpeed works on them."""

    def __init__(self, undo: ExitStack, engine: Engine, sub_groups: list[list[Member]]) -> None:
        self._zero = zero = engine.optimizer
        self._sub_groups = sub_groups
        given = given_groups(engine)
        _in_use.add(engine.basic_optimizer)
        undo.callback(_in_use.discard, engine.basic_optimizer)
        _put_users_optimizer_back(engine)
        self._empty = given.empty if _are_empty_groups_missed(engine, given) else {}
        # DeepSpeed trains sub-groups, which are pieces of the groups. These two map each to the index of its group.
        self.stock_indices: dict[int, int] = zero.sub_group_to_group_id
        self._user_indices = self._find_user_indices(given)
        self.lags: dict[str, Lag] = {}
        _fill(zero.optimizer, given.members)
        undo.callback(lambda: _fill(zero.optimizer, [[] for _ in zero.optimizer.param_groups]))
        self._to_user_layout()
        undo.callback(self._to_stock_layout)

    def _find_user_indices(self, given: GivenGroups) -> dict[int, int]:
        count = len(given.members) + len(self._empty)
        indices = [index for index in range(count) if index not in self._empty]
        index_of = {
            id(member): index for index, members in zip(indices, given.members, strict=True) for member in members
        }
        return {sub_group: index_of[id(members[0])] for sub_group, members in enumerate(self._zero.fp16_groups)}

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """DeepSpeed expects no parameters in the groups, and puts its flat masters there."""
        optimizer = self._zero.optimizer
        for sub_group, members in enumerate(self._sub_groups if self.lags else ()):
            if lags := {member.name: self.lags[member.name] for member in members if member.name in self.lags}:
                group = optimizer.param_groups[self._zero.sub_group_to_group_id[sub_group]]
                group[BEHIND] = group.get(BEHIND, {}) | lags
        try:
            with with_members(optimizer, [[] for _ in optimizer.param_groups]):
                yield
        finally:
            self.lags.clear()
            for group in optimizer.param_groups:
                self.lags.update(group.pop(BEHIND, {}))

    @contextmanager
    def as_on_stock(self) -> Iterator[None]:
        self._to_stock_layout()
        try:
            with self.emptied():
                yield
        finally:
            self._to_user_layout()

    def _to_user_layout(self) -> None:
        for inner in torch_optimizers(self._zero):
            for index, group in self._empty.items():
                inner.param_groups.insert(index, group)
        self._zero.sub_group_to_group_id = self._user_indices

    def _to_stock_layout(self) -> None:
        for inner in torch_optimizers(self._zero):
            for index in reversed(self._empty):
                del inner.param_groups[index]
        self._zero.sub_group_to_group_id = self.stock_indices


def _are_empty_groups_missed(engine: Engine, given: GivenGroups) -> bool:
    """Those that nothing counts on stay deleted, so that a later scheduler saves the same state as on stock."""
    if engine.lr_scheduler is not None:
        return engine.lr_scheduler is engine.client_lr_scheduler  # Otherwise DeepSpeed made it, without those groups.
    has_scheduler = any("initial_lr" in group for group in given.empty.values())
    have_others_moved = any(index < len(given.members) for index in given.empty)
    return has_scheduler or have_others_moved


def _put_users_optimizer_back(engine: Engine) -> None:
    """DeepSpeed replaces an Adagrad with a new one, which the user's scheduler does not reach."""
    given, replacement = engine.basic_optimizer, engine.optimizer.optimizer
    is_scheduled_by_config = engine.lr_scheduler is not None and engine.client_lr_scheduler is None
    if given is not replacement and not is_scheduled_by_config:
        given.state = replacement.state
        engine.optimizer.optimizer = given
