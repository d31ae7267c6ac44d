"""Steps only those parameters of a flat master that have a gradient.

[Note: partial steps]
A torch optimizer skips a parameter whose `.grad` is None: the value, the moments and the step count all stay. DeepSpeed
joins the parameters of a sub-group into one flat master, so momentum and weight decay move all of them. Here the
optimizer gets views of the master instead, one for each run of neighbours that have a gradient, with views of the
master's state. That needs no copy. `flat_state.py` says how a parameter that has missed steps keeps its step count.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat import engines
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam, weight_of
from zero3_ckpt._optimizer.flat_state import BEHIND, Lag, can_be_split, copy_of, counters_in
from zero3_ckpt._optimizer.members import Member, State, is_scalar
from zero3_ckpt._patches import patch, patch_item


class PartialSteps:
    """Keeps DeepSpeed's step of flat shards away from one engine's idle parameters."""

    def __init__(self, optimizer: engines.Optimizer, sub_groups: list[list[Member]]) -> None:
        self._optimizer = optimizer
        self._sub_groups = sub_groups
        self._idle: set[ShardedParam] | None = None  # This is None unless the running step leaves some out.

    def leave_out(self, undo: ExitStack, idle: set[ShardedParam]) -> None:
        """Changes DeepSpeed's step until `undo` is closed, if any parameter is idle or has missed earlier steps."""
        optimizer = self._optimizer
        if not idle and not any(group.get(BEHIND) for group in optimizer.optimizer.param_groups):
            return
        self._idle = idle
        undo.callback(setattr, self, "_idle", None)
        if hasattr(optimizer, "_can_copy_back_from_cpu_adam"):
            # That shortcut uploads the weights from inside the optimizer, which it expects to step the whole master.
            patch(undo, optimizer, "optimizer._can_copy_back_from_cpu_adam", lambda can_copy_back, sub_group: False)
        if hasattr(optimizer, "_apply_muon_to_accumulated_grads") and optimizer.use_muon:
            _hide_from_muon(undo, optimizer, idle)

    def step_sub_group(self, step: Callable[..., None], sub_group: int, **options: Any) -> None:
        """`step` is DeepSpeed's `_optimizer_step`."""
        if (idle := self._idle) is None:
            step(sub_group, **options)
            return
        optimizer = self._optimizer
        members = self._sub_groups[sub_group]
        group_index = optimizer.sub_group_to_group_id[sub_group]
        group = optimizer.optimizer.param_groups[group_index]
        lags = group.get(BEHIND, {})
        if not any(member.weight in idle or member.name in lags for member in members):
            step(sub_group, **options)
            return

        def step_partly(inner: Any, inner_step: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            partial_step = PartialStep(inner, inner.param_groups[group_index], members, lags)
            partial_step.take(partial(inner_step, *args, **kwargs), idle)

        with ExitStack() as undo:
            for inner in engines.torch_optimizers(optimizer):
                patch(undo, inner, "torch_optimizer.step", partial(step_partly, inner))
            step(sub_group, **options)
        if lags:
            group[BEHIND] = lags
        else:
            group.pop(BEHIND, None)


def _hide_from_muon(undo: ExitStack, optimizer: engines.Optimizer, idle: set[ShardedParam]) -> None:
    """DeepSpeed updates Muon's momentum itself, before the optimizer's step."""

    def update_active(update: Callable[..., None], sub_group: int, items: list[Any], *args: Any) -> None:
        update(sub_group, [item for item in items if weight_of(item[0]) not in idle], *args)

    patch(undo, optimizer, "optimizer._muon_update_sub_group", update_active)
    for weight in idle:  # With an offloaded optimizer, DeepSpeed goes by this attribute.
        if getattr(weight.parameter, "use_muon", False):
            patch_item(undo, weight.parameter, "parameter.use_muon", False)


class PartialStep:
    """One step of a torch optimizer whose group holds a sub-group's master. `PartialSteps` makes and takes it."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, group: dict[str, Any], members: list[Member], lags: dict[str, Lag]
    ) -> None:
        """`lags` is updated in place."""
        self._optimizer = optimizer
        self._group = group
        (self._master,) = group["params"]
        self._members = members
        self._lags = lags

    def take(self, step: Callable[[], Any], idle: Collection[ShardedParam]) -> None:
        state = self._optimizer.state.get(self._master, {})
        is_new = not state and not any(member.name in self._lags for member in self._members)
        leading = Lag(missed_steps=0, counters=None if is_new else counters_in(state))
        lags = {member: self._lags.get(member.name, leading) for member in self._members}
        active = [member for member in self._members if member.weight not in idle]
        if not active:
            return
        resting = [member for member in self._members if member.weight in idle]
        if is_new or not can_be_split(state, self._members):
            counters = dict.fromkeys(active, self._step_whole_master(step, resting))
        else:
            counters = self._step_views(step, active, lags)
        for member in active:
            lags[member] = Lag(missed_steps=lags[member]["missed_steps"], counters=counters[member])
        for member in resting:
            lags[member] = Lag(missed_steps=lags[member]["missed_steps"] + 1, counters=lags[member]["counters"])
        self._store(lags)

    def _step_whole_master(self, step: Callable[[], Any], resting: list[Member]) -> State:
        """Lets the optimizer create the master's state, or update a quantized one, and puts the idle values back."""
        master = self._master.detach()
        kept = [(run, readback.to_host(master[run], copy=True)) for run in _runs(resting)]
        step()
        for run, values in kept:
            master[run].copy_(values)
        return counters_in(self._optimizer.state.get(self._master, {}))

    def _step_views(
        self, step: Callable[[], Any], active: list[Member], lags: dict[Member, Lag]
    ) -> dict[Member, State]:
        """Returns the new counters. A fused kernel takes one step count, so each count gets a call of its own."""
        cohorts: dict[tuple[int, bool], list[Member]] = defaultdict(list)
        for member in active:
            cohorts[lags[member]["missed_steps"], lags[member]["counters"] is None].append(member)
        options = dict(self._group)
        counters: dict[Member, State] = {}
        for cohort in cohorts.values():
            self._group.update(options)  # Some optimizers count their steps in the group, and should count this once.
            counters.update(dict.fromkeys(cohort, self._step_cohort(step, cohort, lags[cohort[0]]["counters"])))
        return counters

    def _step_cohort(self, step: Callable[[], Any], cohort: list[Member], counters: State | None) -> State:
        states = self._optimizer.state
        elementwise = {key: value for key, value in states.get(self._master, {}).items() if not is_scalar(value)}
        runs = _runs(cohort)
        views = [self._view(run) for run in runs]
        if counters is not None:  # Otherwise the optimizer makes their first state, which need not be zeros.
            for run, view in zip(runs, views, strict=True):
                states[view] = {key: value[run] for key, value in elementwise.items()} | self._copy_of(counters)
        self._group["params"] = views
        try:
            step()
        finally:
            self._group["params"] = [self._master]
            results = [states.pop(view, {}) for view in views]
        for run, result in zip(runs, results, strict=True):
            self._write_back(run, result)
        return counters_in(results[-1])  # DeepSpeed's FusedAdam counts only in its last parameter's state.

    def _write_back(self, run: slice, state_of_view: State) -> None:
        for key, value in state_of_view.items():
            if not is_scalar(value):
                state = self._optimizer.state[self._master]
                if state.get(key) is None:
                    state[key] = value.new_zeros(self._master.shape)
                state[key][run].copy_(value)  # This does nothing if the optimizer updated the view in place.

    def _store(self, lags: dict[Member, Lag]) -> None:
        """The master's own counters are those of the parameters that are furthest on."""
        leading = min(
            (lag for lag in lags.values() if lag["counters"] is not None), key=lambda lag: lag["missed_steps"]
        )
        if leading["counters"]:
            self._optimizer.state[self._master].update(self._copy_of(leading["counters"]))
        for member, lag in lags.items():
            missed_steps = lag["missed_steps"] - leading["missed_steps"]
            if missed_steps or lag["counters"] is None:
                self._lags[member.name] = Lag(missed_steps=missed_steps, counters=lag["counters"])
            else:
                self._lags.pop(member.name, None)

    def _view(self, run: slice) -> Tensor:
        view = self._master.detach()[run].requires_grad_()
        view.grad = self._master.grad[run]
        return view

    def _copy_of(self, counters: State) -> State:
        return copy_of(counters, self._optimizer.state.get(self._master, {}))


def _runs(members: list[Member]) -> list[slice]:
    """Joins the places of neighbours."""
    runs: list[slice] = []
    for member in members:
        if runs and runs[-1].stop == member.start:
            runs[-1] = slice(runs[-1].start, member.end)
        else:
            runs.append(slice(member.start, member.end))
    return runs
