"""Steps only those parameters of a flat master that have a gradient.

[Note: partial steps]
A torch optimizer skips a parameter whose `.grad` is None: the value, the moments and the step count all stay. DeepSpeed
joins the parameters of a sub-group into one flat master, so momentum and weight decay move all of them. Here the
optimizer gets views of the master instead, one for each run of neighbours that have a gradient, with views of the
master's state. That needs no knowledge of the optimizer, and no copy.

What the state has once for the whole master, such as Adam's step count, is called its counters here. A parameter that
has missed steps needs counters of its own. They are kept in its group's options, and so are saved with checkpoints.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam

BEHIND = "zero3_ckpt_behind"  # The option of a group that maps a parameter's name to its `Lag`.
State = dict[str, Any]


class Lag(TypedDict):
    """How a parameter differs from those of its sub-group that have taken the most steps."""

    missed_steps: int
    counters: State | None  # This is None until it has taken a step.


@dataclass(frozen=True)
class Member:
    """A parameter's place in its sub-group's flat master."""

    weight: ShardedParam
    name: str
    start: int
    end: int


class PartialStep:
    """One step of a torch optimizer whose group holds a sub-group's master. `IdleParameters` makes and takes it."""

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
        leading = Lag(missed_steps=0, counters=None if is_new else self._counters_in(state))
        lags = {member: self._lags.get(member.name, leading) for member in self._members}
        active = [member for member in self._members if member.weight not in idle]
        if not active:
            return
        resting = [member for member in self._members if member.weight in idle]
        if is_new or not self._can_split(state):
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
        return self._counters_in(self._optimizer.state.get(self._master, {}))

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
        elementwise = {key: value for key, value in states.get(self._master, {}).items() if self._is_elementwise(value)}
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
        return self._counters_in(results[-1])  # DeepSpeed's FusedAdam counts only in its last parameter's state.

    def _write_back(self, run: slice, state_of_view: State) -> None:
        for key, value in state_of_view.items():
            if not _is_scalar(value):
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

    def _counters_in(self, state: State) -> State:
        return {key: copy.deepcopy(value) for key, value in state.items() if _is_scalar(value)}

    def _copy_of(self, counters: State) -> State:
        """A checkpoint brings counters back on the host, and a fused optimizer needs them on the device."""
        state = self._optimizer.state.get(self._master, {})
        return {
            key: value.to(state.get(key, value), copy=True) if isinstance(value, Tensor) else value
            for key, value in counters.items()
        }

    def _can_split(self, state: State) -> bool:
        return all(_is_scalar(value) or self._is_elementwise(value) for value in state.values())

    def _is_elementwise(self, value: Any) -> bool:
        return type(value) is Tensor and value.shape == self._master.shape


def _is_scalar(value: Any) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float | None)


def _runs(members: list[Member]) -> list[slice]:
    """Joins the places of neighbours."""
    runs: list[slice] = []
    for member in members:
        if runs and runs[-1].stop == member.start:
            runs[-1] = slice(runs[-1].start, member.end)
        else:
            runs.append(slice(member.start, member.end))
    return runs
