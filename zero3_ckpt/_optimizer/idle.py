"""Leaves a parameter alone in a step in which no rank has a gradient for it, because it is frozen or was not used."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from zero3_ckpt._compat import engines
from zero3_ckpt._core.context import agree
from zero3_ckpt._core.gradients.reducer import Reducer
from zero3_ckpt._core.param import ShardedParam, weight_of
from zero3_ckpt._optimizer.partial_steps import BEHIND, Member, PartialStep
from zero3_ckpt._patches import patch, patch_item


class IdleParameters:
    """Finds one engine's idle parameters before each step, and keeps DeepSpeed's step away from them."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, reducer: Reducer) -> None:
        self._optimizer = optimizer = engine.optimizer
        self._reducer = reducer
        names = {id(parameter): name for parameter, name in engine.param_names.items()}  # Checkpoints use these.
        self._sub_groups = [_members_of(sub_group, names) for sub_group in optimizer.fp16_groups]
        self._trained = [member.weight for members in self._sub_groups for member in members]
        self._idle: set[ShardedParam] | None = None  # This is None unless the running step leaves some out.
        patch(undo, optimizer, "optimizer.set_fp32_grad_for_param", self._set_gradient)
        patch(undo, optimizer, "optimizer.set_local_grad_for_param", self._set_gradient)

    def find(self) -> set[ShardedParam]:
        """Every rank has to call this if any rank lacks a gradient."""
        computed = [weight in self._reducer.computed for weight in self._trained]
        has_gradient = agree(self._optimizer.dp_process_group, *computed)
        return {weight for weight, has_one in zip(self._trained, has_gradient, strict=True) if not has_one}

    def is_any_behind(self) -> bool:
        """Whether a parameter has missed earlier steps, and so has a step count of its own."""
        return any(group.get(BEHIND) for group in self._optimizer.optimizer.param_groups)

    def leave_out(self, undo: ExitStack, idle: set[ShardedParam]) -> None:
        """Changes DeepSpeed's step until `undo` is closed. Other steps pay nothing for this."""
        optimizer = self._optimizer
        self._idle = idle
        undo.callback(setattr, self, "_idle", None)
        if hasattr(optimizer, "_can_copy_back_from_cpu_adam"):
            # That shortcut uploads the weights from inside the optimizer, which it expects to step the whole master.
            patch(undo, optimizer, "optimizer._can_copy_back_from_cpu_adam", lambda can_copy_back, sub_group: False)
        if hasattr(optimizer, "_apply_muon_to_accumulated_grads") and optimizer.use_muon:
            _hide_from_muon(undo, optimizer, idle)

    def _set_gradient(self, set_gradient: Callable[..., None], value: torch.Tensor, param: Any) -> None:
        """DeepSpeed's `safe_set_full_grad` and `safe_set_local_grad` stand for an assignment to `.grad`."""
        set_gradient(value, param)
        if param.requires_grad:
            self._reducer.computed.add(weight_of(param))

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
                patch(undo, inner, "client_optimizer.step", partial(step_partly, inner))
            step(sub_group, **options)
        if lags:
            group[BEHIND] = lags
        else:
            group.pop(BEHIND, None)


def _members_of(sub_group: list[Any], names: dict[int, str]) -> list[Member]:
    members = []
    start = 0
    for parameter in sub_group:
        weight = weight_of(parameter)
        members.append(Member(weight, names.get(id(parameter), str(weight.index)), start, start + weight.shard_size))
        start += weight.shard_size
    return members


def _hide_from_muon(undo: ExitStack, optimizer: engines.Optimizer, idle: set[ShardedParam]) -> None:
    """DeepSpeed updates Muon's momentum itself, before the optimizer's step."""

    def update_active(update: Callable[..., None], sub_group: int, items: list[Any], *args: Any) -> None:
        update(sub_group, [item for item in items if weight_of(item[0]) not in idle], *args)

    patch(undo, optimizer, "optimizer._muon_update_sub_group", update_active)
    for weight in idle:  # With an offloaded optimizer, DeepSpeed goes by this attribute.
        if getattr(weight.parameter, "use_muon", False):
            patch_item(undo, weight.parameter, "parameter.use_muon", False)
