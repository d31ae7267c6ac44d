"""Runs DeepSpeed's optimizer step so that it changes what the user's optimizer would under DDP.

DeepSpeed's step still looks for an overflow, clips, unscales, and copies the masters to the weights. Only its call of
the user's optimizer is replaced, unless that is known to treat flat shards right.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._compat import engines
from zero3_ckpt._core import readback
from zero3_ckpt._core.context import agree
from zero3_ckpt._core.gradients.step import Step
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.placement import Placement
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._model.scope import Code, scope
from zero3_ckpt._optimizer.choice import Choice
from zero3_ckpt._optimizer.clipping import Clipping
from zero3_ckpt._optimizer.gradients import Gradients
from zero3_ckpt._optimizer.members import members_of
from zero3_ckpt._optimizer.partial_steps import PartialSteps
from zero3_ckpt._optimizer.state import OptimizerState
from zero3_ckpt._optimizer.untrained import UntrainedParameters
from zero3_ckpt._patches import patch_item


class Update:
    """One engine's step. Its wrapper enters `around_step`, and calls `check` and later `run`."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, model: ModelState, step: Step, choice: Choice) -> None:
        sub_groups = members_of(engine)
        self._zero = engine.optimizer
        self._reducer = step.grad_sync.reducer
        self._trained = list(self._reducer.dtypes)
        self.state = OptimizerState(undo, engine, sub_groups, choice.placement, choice.shows_flat_state)
        self.gradients = Gradients(undo, engine, model, step)
        self.clipping = Clipping(engine.optimizer, self.gradients, model.gatherer.rank_check)
        self._untrained = UntrainedParameters(engine)
        self._partial_steps = PartialSteps(engine.optimizer, sub_groups)
        self._idle: set[ShardedParam] = set()
        self._flat_gradients: list[Tensor] = []

    @contextmanager
    def around_step(self) -> Iterator[None]:
        """Runs the optimizer's hooks once, where they can read and change whole weights, gradients and states."""
        optimizer = self._zero.optimizer
        before = list(getattr(optimizer, "_optimizer_step_pre_hooks", {}).values())
        after = list(getattr(optimizer, "_optimizer_step_post_hooks", {}).values())
        for hook in before:
            hook(optimizer, (optimizer,), {})
        with self.clipping.for_step(), ExitStack() as undo:
            self.gradients.store_changes()
            self.gradients.cleared()
            undo.enter_context(self.state.changing())
            if before or after:
                patch_item(undo, optimizer, "client_optimizer._optimizer_step_pre_hooks", {})
                patch_item(undo, optimizer, "client_optimizer._optimizer_step_post_hooks", {})
            yield
        for hook in () if self._zero.overflow else after:
            hook(optimizer, (optimizer,), {})

    def check(self) -> None:
        self._untrained.check()

    def run(self, step: Callable[[], Any], any_rank_lacks_a_gradient: bool) -> Any:
        if not self._zero.offload_optimizer:
            engines.hand_over_gradient_shards(self._zero)
        self._idle = idle = self._untrained.removed | (self._find_idle() if any_rank_lacks_a_gradient else set())
        try:
            with ExitStack() as undo:
                if self.state.placement is Placement.FLAT:
                    undo.enter_context(self.state.flat_for_step())
                    self._partial_steps.leave_out(undo, idle)
                result = step()
        finally:
            self._flat_gradients = []
        self._reducer.shards_cleared()  # With offload, DeepSpeed's step does not call zero_grad().
        if not self._zero.overflow:
            ShardedParam.stepped([weight for weight in self._trained if weight not in idle] if idle else self._trained)
        return result

    def step_sub_group(self, step: Callable[..., None], sub_group: int, **options: Any) -> None:
        """Wraps DeepSpeed's `_optimizer_step`. The user's optimizer is called once, when all gradients are ready."""
        if self.state.placement is Placement.FLAT:
            with scope(Code.USER):
                self._partial_steps.step_sub_group(step, sub_group, **options)
            return
        flat_masters = self._zero.fp32_partitioned_groups_flat
        self._flat_gradients.append(flat_masters[sub_group].grad)
        if len(self._flat_gradients) == len(flat_masters) and self._unscale_for_autocast():
            self._step_parameters(flat_masters)
            for earlier in range(sub_group):  # DeepSpeed has copied these before they changed.
                self._zero._reassign_or_swap_out_partitioned_parameters(earlier)

    def _find_idle(self) -> set[ShardedParam]:
        """Those for which no rank has a gradient, because they are frozen or were not used."""
        computed = [weight in self._reducer.computed for weight in self._trained]
        has_gradient = agree(self._zero.dp_process_group, *computed)
        return {weight for weight, has_one in zip(self._trained, has_gradient, strict=True) if not has_one}

    def _step_parameters(self, flat_masters: list[Tensor]) -> None:
        mover = self.state.mover()
        gradients = {m: value for m, value in mover.collect(self._flat_gradients).items() if m.weight not in self._idle}
        self._flat_gradients = []
        mover.lend(flat_masters, gradients, self._zero.optimizer.step)

    def _unscale_for_autocast(self) -> bool:
        """Does the job of DeepSpeed's GradScaler for float16 autocast. Returns False, on all ranks, on an overflow."""
        if not (scaler := getattr(self._zero, "torch_autocast_gradscaler", None)):
            return True
        is_finite = torch.stack([gradient.isfinite().all() for gradient in self._flat_gradients]).all()
        (has_overflow,) = agree(self._zero.dp_process_group, not readback.to_python(is_finite))
        if has_overflow:
            self._flat_gradients[0].fill_(torch.inf)  # Every rank's scaler has to back off.
        holders = [SimpleNamespace(grad=gradient) for gradient in self._flat_gradients]
        scaler.unscale_(SimpleNamespace(param_groups=[{"params": holders}]))
        scaler.update()
        return not has_overflow
