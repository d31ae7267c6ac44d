"""Converts between a state for each parameter's shard and DeepSpeed's one state for each flat master.

What a flat state has once for the whole master, such as Adam's step count, is called its counters here. A parameter
that has missed steps needs counters of its own. While DeepSpeed steps, saves or loads, they are in its group's options.
"""

import copy
from collections import defaultdict
from typing import TypedDict

import torch
from torch import Tensor

from zero3_ckpt._core import readback
from zero3_ckpt._optimizer.members import Member, State, is_elementwise, is_scalar

BEHIND = "zero3_ckpt_behind"  # The option of a group that maps a parameter's name to its `Lag`.


class Lag(TypedDict):
    """How a parameter differs from those of its sub-group that have taken the most steps."""

    missed_steps: int
    counters: State | None  # This is None until it has taken a step.


def counters_in(state: State) -> State:
    return {name: copy.deepcopy(value) for name, value in state.items() if is_scalar(value)}


def copy_of(counters: State, like: State) -> State:
    """A checkpoint brings counters back on the host, and a fused optimizer needs them on the device."""
    return {
        name: value.to(like.get(name, value), copy=True) if isinstance(value, Tensor) else value
        for name, value in counters.items()
    }


def can_be_joined(member: Member, state: State) -> bool:
    return all(is_scalar(value) or is_elementwise(value, member.weight.shard_size) for value in state.values())


def can_be_split(flat: State, members: list[Member]) -> bool:
    return all(is_scalar(value) or is_elementwise(value, members[-1].end) for value in flat.values())


def split(flat: State, member: Member, lags: dict[str, Lag]) -> State:
    """The member's state, whose tensors are views of the flat ones."""
    counters = lags[member.name]["counters"] if member.name in lags else {}
    if counters is None:
        return {}
    own = {name: counters.get(name, value) for name, value in flat.items() if is_scalar(value)}
    return {name: member.part_of(value) for name, value in flat.items() if name not in own} | copy_of(own, flat)


def join(states: dict[Member, State], old: State, lags: dict[str, Lag]) -> State:
    """Returns the flat state of a sub-group, and updates `lags`. The members' tensors become views of the flat ones."""
    for member in states:
        lags.pop(member.name, None)
    if not any(states.values()):
        return {}
    numbers = _numbers_in(states)
    steps = {member: int(numbers[member].get("step") or 0) for member, state in states.items() if state}
    leading = max(steps, key=steps.__getitem__)
    flat = counters_in(states[leading])
    length = max(member.end for member in states)
    for member, state in states.items():
        if not state:
            lags[member.name] = Lag(missed_steps=max(1, steps[leading]), counters=None)
        elif numbers[member] != numbers[leading]:
            missed_steps = max(1, steps[leading] - steps[member])
            lags[member.name] = Lag(missed_steps=missed_steps, counters=counters_in(state))
        for name, value in state.items():
            if not is_scalar(value):
                if flat.get(name) is None:
                    flat[name] = old[name] if is_elementwise(old.get(name), length) else value.new_zeros(length)
                place = member.part_of(flat[name])
                if place.data_ptr() != value.data_ptr():
                    place.copy_(value)
                if place.device == value.device and not vars(value):  # A paged state has attributes, and has to stay.
                    state[name] = place
    return flat


def fill_copies_of_weights(flat: State, stateless: list[Member], master: Tensor) -> None:
    """Stock has no parameter without a state. Zeros suit a moment, but would pull a weight to Lookahead's slow copy."""
    master = master.detach()
    for value in flat.values() if stateless else ():
        if is_elementwise(value, len(master)) and value.device == master.device:
            follows_the_weights = ((value - master) * (value != 0)).norm() < value.float().norm() / 2
            for member in stateless if follows_the_weights else ():
                member.part_of(value).copy_(member.part_of(master))


def _numbers_in(states: dict[Member, State]) -> dict[Member, State]:
    """A fused optimizer's counters lie on the device, and are read with one wait."""
    numbers = {member: {n: v for n, v in state.items() if is_scalar(v)} for member, state in states.items()}
    by_device = defaultdict(list)
    for counters in numbers.values():
        for name, value in counters.items():
            if isinstance(value, Tensor):
                by_device[value.device, value.dtype].append((counters, name))
    for places in by_device.values():
        values = readback.to_python(torch.stack([counters[name].reshape(()) for counters, name in places]))
        for (counters, name), value in zip(places, values, strict=True):
            counters[name] = value
    return numbers
