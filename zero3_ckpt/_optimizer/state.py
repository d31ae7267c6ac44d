"""Gives an optimizer's state the form that each of its users needs.

The user's code            A state for each of its own parameters, with whole tensors. Shards are behind lazy views.
The optimizer's step       The same with real shards or whole tensors, or a flat state under `Placement.FLAT`.
DeepSpeed's checkpoints    A flat state for each master, as on stock. Whole tensors are saved by `records.py`.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.utils import _pytree

from zero3_ckpt._compat import engines
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.placement import IS_FLAT, RECORD, Placement
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._optimizer import flat_state, records
from zero3_ckpt._optimizer.groups import GroupLayout
from zero3_ckpt._optimizer.members import Member, State, Table, disown, is_scalar, tables_of
from zero3_ckpt._optimizer.state_views import StateViews, TableOnDemand, like_master
from zero3_ckpt._optimizer.whole_tensors import Owners, Replicas, Shards
from zero3_ckpt._patches import patch


class OptimizerState:
    """Owns the placement of one engine's optimizer, which a checkpoint may change, and the form of its state."""

    def __init__(
        self,
        undo: ExitStack,
        engine: engines.Engine,
        sub_groups: list[list[Member]],
        placement: Placement,
        shows_flat_state: bool,
    ) -> None:
        """`shows_flat_state` is False where the flat state is on NVMe, or other code than the step relies on it."""
        zero = self._zero = engine.optimizer
        self.groups = GroupLayout(undo, engine, sub_groups)
        self.members = [member for members in sub_groups for member in members]
        self.owners = Owners(self.members)
        self._sub_groups = sub_groups
        self._optimizer = zero.optimizer
        self._place(placement)
        self._views = StateViews(engine, self.members, lambda: self._flat or {})
        self._flat: Table | None = None  # The flat state, if `optimizer.state` only shows it.
        self.is_hidden = False  # The views are out of the tables, as in a step.
        self._is_flat_now = False
        self._adopted: list[Table] = []
        if placement is Placement.FLAT and shows_flat_state:
            self._show_flat_state(undo)
        patch(undo, zero, "optimizer.state_dict", self._state_dict)
        patch(undo, zero, "optimizer.load_state_dict", self._load_state_dict)
        patch(undo, zero, "optimizer._get_fp32_opt_state_partition", self._partition_for_deepspeed)

    def tensors(self) -> list[Tensor]:
        """What the state takes of this rank's memory."""
        tables = tables_of(self._optimizer) if self._flat is None else [self._flat]
        values = _pytree.tree_leaves([state for table in tables for state in table.values()])
        return [value for value in values if type(value) is Tensor] + self._views.shards()

    def mover(self) -> Shards:
        if self.placement is Placement.OWNERS:
            return self.owners
        return Replicas(self.members) if self.placement is Placement.REPLICAS else Shards(self.members)

    def shows_only_a_part(self) -> bool:
        """Whether the user's code would miss states that other ranks own. There are none before a step or a load."""
        is_spread = self.placement is Placement.OWNERS and any(member.weight.ranks > 1 for member in self.members)
        return is_spread and self._views.version > 0 and not self.is_hidden

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Surrounds a step or a load, from before the ranks have agreed to it."""
        if self.is_hidden:
            yield
            return
        with self._hidden():
            self._views.outdate()
            try:
                yield
            finally:
                self._views.changed()

    @contextmanager
    def flat_for_step(self) -> Iterator[None]:
        with self._hidden(), self._flat_in_place_of_views(), self.groups.emptied():
            yield

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Surrounds `offload_states` and `reload_states`, which move only the flat state of DeepSpeed's own Adam."""
        with self._hidden(), nullcontext() if self._flat is None else self._flat_in_place_of_views():
            yield

    @contextmanager
    def as_on_stock(self) -> Iterator[None]:
        """Surrounds DeepSpeed's save or load."""
        if self._is_flat_now:
            yield
            return
        with ExitStack() as undo:
            undo.enter_context(self._hidden())
            is_flat = self.placement is Placement.FLAT
            undo.enter_context(self._flat_in_place_of_views() if is_flat else self._flat_in_place_of_own())
            undo.enter_context(self.groups.as_on_stock())
            self._is_flat_now = True
            undo.callback(setattr, self, "_is_flat_now", False)
            yield

    def _place(self, placement: Placement) -> None:
        self.placement = placement
        setattr(self._zero, IS_FLAT, placement is Placement.FLAT)

    # The user's form

    @contextmanager
    def _hidden(self) -> Iterator[None]:
        """Inside this, the tables hold real tensors."""
        if self.is_hidden:
            yield
            return
        self._views.store_changes()
        self._views.hide(self._tables_of_shards())
        self._adopt_whole_states()
        self.is_hidden = True
        try:
            yield
        finally:
            self.is_hidden = False
            self._views.show(self._tables_of_shards())

    def _tables_of_shards(self) -> list[Table]:
        if self.placement is Placement.SHARDS:
            return tables_of(self._optimizer)
        table = self._optimizer.state
        is_unused = self._flat is None or (isinstance(table, TableOnDemand) and not table.is_in_use())
        return [] if is_unused else [table]

    @outside_modes
    def _adopt_whole_states(self) -> None:
        """The optimizer's constructor or its `load_state_dict` has made these for the parameters, on every rank."""
        if self.placement not in (Placement.OWNERS, Placement.REPLICAS):
            return
        tables = tables_of(self._optimizer)
        for table in [table for table in tables if not any(table is known for known in self._adopted)]:
            for member in self.members:
                parameter, master = member.weight.parameter, self._masters()[member.sub_group]
                if self.placement is Placement.OWNERS and not self.owners.is_own(member):
                    disown(table, parameter)
                for name, value in (state := table.get(parameter, {})).items():
                    if isinstance(value, Tensor) and name != "step":
                        state[name] = like_master(records.copy_of(value), parameter.dtype, master)
        self._adopted = tables

    def _show_flat_state(self, undo: ExitStack) -> None:
        def fill(table: Table) -> None:
            assert self._flat is not None
            self._split(self._flat, table)
            self._views.show([table])

        optimizer = self._optimizer
        flat = self._flat = defaultdict(dict, optimizer.state)
        given = {m.weight.parameter: flat.pop(m.weight.parameter) for m in self.members if m.weight.parameter in flat}
        optimizer.state = TableOnDemand(fill, lambda: self._flat or {})
        if any(given.values()):  # The user's code has loaded these before `initialize`.
            optimizer.state.update(given)
        undo.callback(lambda: setattr(optimizer, "state", self._flat))

    # DeepSpeed's form

    @contextmanager
    def _flat_in_place_of_views(self) -> Iterator[None]:
        optimizer = self._optimizer
        if self._flat is None:
            for table in tables_of(optimizer):  # A look at a parameter's state leaves an empty one behind.
                for key in [key for key, state in table.items() if isinstance(state, dict) and not state]:
                    del table[key]
            yield
            return
        shown, in_use = optimizer.state, self._tables_of_shards()
        if in_use:
            self._join(self._optimizers_own(shown), self._flat)
        optimizer.state = self._flat
        try:
            yield
        finally:
            self._flat, optimizer.state = optimizer.state, shown
            if in_use:
                self._split(self._flat, shown)

    @contextmanager
    def _flat_in_place_of_own(self) -> Iterator[None]:
        """Shards are joined if they can be. What a load then leaves in the tables takes the old states' place."""
        optimizer = self._optimizer
        loaded: list[dict[str, Any]] = []

        def load(load_flat: Callable[..., None], state_dict: dict[str, Any]) -> None:
            loaded.append(state_dict)
            if RECORD not in state_dict:
                load_flat(state_dict)

        can_join = self._can_join()
        with ExitStack() as until_loaded:
            own = until_loaded.enter_context(records.without_states(optimizer))
            for table, states in zip(tables_of(optimizer), own, strict=True):
                if can_join:
                    self._join(states, table)
            patch(until_loaded, optimizer, "client_optimizer.load_state_dict", load)
            try:
                yield
            finally:
                flat_tables = [self._pop_masters(table) for table in tables_of(optimizer)]
        if loaded and RECORD in loaded[0]:
            self._place(records.load(optimizer, loaded[0][RECORD], self.members, self._masters()))
        elif loaded:
            self._take_flat_state(flat_tables)
        self._adopted = tables_of(optimizer)

    def _take_flat_state(self, flat_tables: list[Table]) -> None:
        has_state = any(state for table in flat_tables for state in table.values())
        can_split = self.placement is Placement.SHARDS and all(
            flat_state.can_be_split(table.get(master, {}), members)
            for table in flat_tables
            for master, members in zip(self._masters(), self._sub_groups, strict=True)
        )
        for table, flat in zip(tables_of(self._optimizer), flat_tables, strict=True):
            for member in self.members:
                table.pop(member.weight.parameter, None)
            if can_split:
                self._split(flat, table)
            else:
                table.update(flat)
        if has_state and not can_split:
            self._place(Placement.FLAT)
            warnings.warn(
                f"This checkpoint has the state of {type(self._optimizer).__name__} for flat shards, so the job goes "
                "on as it was saved, and not as under DDP. To start it afresh, pass load_optimizer_states=False.",
                Zero3CkptWarning,
                stacklevel=1,
            )

    def _can_join(self) -> bool:
        return self.placement is Placement.SHARDS and all(
            flat_state.can_be_joined(member, table.get(member.weight.parameter, {}))
            for table in tables_of(self._optimizer)
            for member in self.members
        )

    def _optimizers_own(self, shown: Table) -> Table:
        """Leaves out what the user's code has added to a parameter's state, which a flat state has no place for."""
        assert self._flat is not None
        own: Table = {}
        for member in self.members:
            state = shown.get(member.weight.parameter, {})
            names = self._flat.get(self._masters()[member.sub_group], {})
            if not names and ("step" in state or "momentum_buffer" in state):  # It was loaded before the first step.
                names = state
            own[member.weight.parameter] = {name: value for name, value in state.items() if name in names}
        return own

    @outside_modes
    def _join(self, table: Table, flat: Table) -> None:
        for master, members in zip(self._masters(), self._sub_groups, strict=True):
            states = {member: table.get(member.weight.parameter, {}) for member in members}
            if joined := flat_state.join(states, flat.pop(master, {}), self.groups.lags):
                flat[master] = joined
                if self.placement is Placement.SHARDS:
                    flat_state.fill_copies_of_weights(joined, [m for m in members if not states[m]], master)

    @outside_modes
    def _split(self, flat: Table, table: Table) -> None:
        """The user's code may hold a parameter's state, so that stays the same object, with what was added to it."""
        for member in self.members:
            of_master = flat.get(self._masters()[member.sub_group], {})
            state = flat_state.split(of_master, member, self.groups.lags)
            if state or member.weight.parameter in table:
                shown: State = table.setdefault(member.weight.parameter, {})
                for name in of_master:
                    shown.pop(name, None)
                shown.update(state)

    def _pop_masters(self, table: Table) -> Table:
        return {master: table.pop(master) for master in self._masters() if master in table}

    def _masters(self) -> list[Tensor]:
        return self._zero.fp32_partitioned_groups_flat

    # These wrap methods of DeepSpeed's optimizer.

    def _state_dict(self, make_state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        with self._hidden():
            with ExitStack() as undo:
                if self.placement is not Placement.FLAT and not self._can_join():
                    saved = {"state": {}, "param_groups": [], RECORD: self._record()}
                    patch(undo, self._optimizer, "client_optimizer.state_dict", lambda _: saved)
                undo.enter_context(self.as_on_stock())
                state_dict = make_state_dict()
            is_torchs_format = _is_torchs_format(state_dict["optimizer_state_dict"])
            if self._can_join() and not (is_torchs_format and len(tables_of(self._optimizer)) == 1):
                state_dict[RECORD] = self._record()  # Its tensors are views of the flat ones, and take no room.
            return state_dict

    def _record(self) -> dict[str, Any]:
        held = [self.placement is not Placement.OWNERS or self.owners.is_own(member) for member in self.members]
        groups = [self.groups.stock_indices[member.sub_group] for member in self.members]
        return records.make(self._optimizer, self.placement, self.members, held, groups)

    def _load_state_dict(self, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.changing(), self.as_on_stock():
            load(*args, **kwargs)

    def _partition_for_deepspeed(self, get: Callable[..., Any], param: Any, *args: Any, **kwargs: Any) -> Any:
        """`safe_get_full_optimizer_state` and its like come here. The key's place differs between releases."""
        key = next((value for value in (*args, *kwargs.values()) if isinstance(value, str)), None)
        if key is None or self._is_flat_now:
            return get(param, *args, **kwargs)
        if self.placement is Placement.FLAT:
            with self._hidden(), self._flat_in_place_of_views():
                return get(param, *args, **kwargs)
        if self.placement is not Placement.SHARDS:
            raise Zero3CkptError(
                f"{type(self._optimizer).__name__} has the placement {self.placement.value!r}, so its state has no "
                "shards. Read `optimizer.state[parameter]` on a rank that holds it."
            )
        with self._hidden():
            states = [table.get(param, {}) for table in tables_of(self._optimizer)]
            state = next((state for state in states if key in state), {})
            return state[key], next(m.sub_group for m in self.members if m.weight.parameter is param)


def _is_torchs_format(saved: dict[str, Any]) -> bool:
    """bitsandbytes, for one, nests each state."""
    if saved.keys() != {"state", "param_groups"}:
        return False
    values = [value for key, state in saved["state"].items() if isinstance(key, int) for value in state.values()]
    return all(isinstance(value, Tensor) or is_scalar(value) for value in values)
