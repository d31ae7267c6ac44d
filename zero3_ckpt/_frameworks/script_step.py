"""Moves an engine's step out of accelerate's `backward`, to where the script calls `optimizer.step()`."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import zero3_ckpt
from zero3_ckpt import _log
from zero3_ckpt._compat import engines, module_tree, torch_internals
from zero3_ckpt._core.gradients.step_state import Contents
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._frameworks.script_source import callers_may_step_later
from zero3_ckpt._optimizer.clipping import Clipping

_ATTRIBUTE = "_zero3_ckpt_script_step"  # It is on the engine and on its ZeRO optimizer.
PATIENCE = 128  # The batches that may go by before a script's first `optimizer.step()`.
_EARLY_STEPS = 1000  # After this many steps, a stray `optimizer.step()` is no reason to end a run.


def will_be_patched(config: dict[str, Any]) -> bool:
    """For what has to be done before the engine exists."""
    return zero3_ckpt.is_installed() and config.get("zero_optimization", {}).get("stage") == 3


class ScriptStep:
    """Decides when one engine steps. It does nothing until accelerate has prepared that engine, and calls `adopt`."""

    def __init__(self, undo: ExitStack, engine: engines.Engine, state: ModelState, clipping: Clipping) -> None:
        assert state.step is not None
        self.clipping = clipping
        self.engine = engine
        self._state = state
        self._step = state.step
        self._is_adopted = False
        self._is_batch_complete: Callable[[], bool] = bool
        self._is_in_backward = False
        self._is_stepping = False
        self._has_taken_a_step = False  # Since the script last called `engine.step`.
        self._is_from_accelerate = False  # The gradients come from `accelerator.backward`.
        self._has_seen_zero_grad = False  # Since the last backward.
        self._script_steps = False  # The script has asked for a step, in any way.
        self._script_steps_the_engine = False
        self._ignored_steps = 0
        self._batches_without_a_step = 0
        self._steps_in_its_place = 0
        self._first_step = undo.enter_context(ExitStack())  # This holds the hooks that wait to take it.
        self._owed_rates: list[Any] | None = None
        for owner in (engine, engine.optimizer):
            setattr(owner, _ATTRIBUTE, self)
            undo.callback(delattr, owner, _ATTRIBUTE)

    @staticmethod
    def of(engine_or_optimizer: Any) -> "ScriptStep | None":
        """Returns None unless it belongs to a live, patched engine that trains."""
        return getattr(engine_or_optimizer, "__dict__", {}).get(_ATTRIBUTE)

    def adopt(self, is_clipping_a_default: bool, is_batch_complete: Callable[[], bool]) -> None:
        """Inside an accumulation, accelerate passes over the script's `step` and `zero_grad`."""
        self._is_adopted = self._state.may_validate_alone = True
        self._is_batch_complete = is_batch_complete
        self.clipping.is_config_a_default = is_clipping_a_default

    def has_gradients(self) -> bool:
        return self._step.state.contents not in (Contents.NOTHING, Contents.FIRST_FAILED)

    def gradient_norm(self, last_steps_norm: Callable[[], Any]) -> Any:
        """Wraps `engine.get_global_grad_norm`, which scripts call after accelerate's backward."""
        is_waiting = self._is_from_accelerate and self._step.state.contents is Contents.WHOLE_BATCH
        return self.clipping.norm() if is_waiting and self.clipping.sees_all_gradients() else last_steps_norm()

    # What the script calls

    def backward(self, backward: Callable[[], Any], ends_the_batch: bool) -> Any:
        """`backward` is accelerate's, which also calls `engine.step` if this ends the batch."""
        self._first_step.close()
        if self._step.is_discarding() or (self._has_seen_zero_grad and not ends_the_batch):
            self.engine.optimizer.zero_grad()
        self._has_seen_zero_grad = False
        self._is_in_backward = True
        try:
            result = backward()
        finally:
            self._is_in_backward = False
        self._is_from_accelerate = True
        if ends_the_batch and not self._script_steps:
            self._wait_for_a_first_step()
        return result

    def zero_grad(self) -> None:
        """A script that runs the engine's own backward counts on this call to leave its gradients alone."""
        is_its_own = self._script_steps_the_engine and not self._is_from_accelerate
        if self.has_gradients() and self._is_batch_complete() and not is_its_own:
            self._has_seen_zero_grad = True
            self.engine.zero_grad()

    def step(self) -> None:
        """The script has called `step` on the optimizer that it gave to accelerate, or on the one that it got back."""
        if not self._is_adopted or self._is_stepping or not self._accepts_the_scripts_step():
            return
        if not self.has_gradients() or not self._is_batch_complete():
            return
        if not self._is_from_accelerate:
            if self._script_steps_the_engine:
                return
            if self._step.state.contents is not Contents.WHOLE_BATCH:
                self._ignore_step()
                return
        self.clipping.ignores_a_default = self.engine.client_optimizer is not None
        try:
            self._take()
        finally:
            self.clipping.ignores_a_default = False

    def allows_engine_step(self) -> bool:
        """`engine.step` asks this. No step is taken inside accelerate's backward, and none is taken twice."""
        if self._is_in_backward:
            return False
        if not self._is_adopted or self._is_stepping:
            return True
        self._script_steps_the_engine = self._script_steps = True
        self._forget_the_owed_step()
        is_repeated = self._has_taken_a_step and not self.has_gradients()
        self._has_taken_a_step = False
        return not is_repeated

    def stepped(self) -> None:
        """The ZeRO optimizer has stepped, whoever called it."""
        self._script_steps |= not self._is_stepping
        self._has_taken_a_step = self._is_stepping
        self._is_from_accelerate = self._has_seen_zero_grad = False

    def _take(self) -> None:
        engine = self.engine
        if not engine.is_gradient_accumulation_boundary():  # The batch's last backward was left out.
            engine.set_gradient_accumulation_boundary(True)
            engine.allreduce_gradients()
        self._is_stepping = True
        try:
            engine.step()
        finally:
            self._is_stepping = False

    def _ignore_step(self) -> None:
        self._ignored_steps += 1
        if self._ignored_steps > 2 * self.engine.gradient_accumulation_steps():
            raise Zero3CkptError(
                "optimizer.step() has trained nothing, because accelerate did not see the backward, and so cannot tell "
                "DeepSpeed where an accumulation ends. Call accelerator.backward(loss) in place of loss.backward()."
            )

    # Scripts that leave every step to accelerate's backward

    def _wait_for_a_first_step(self) -> None:
        self._batches_without_a_step += 1
        count = self._batches_without_a_step
        if self._steps_in_its_place or self._owed_rates is not None:
            self._step_in_its_place()
        elif count == 1 and not callers_may_step_later():
            self._owed_rates = [group["lr"] for group in self.engine.optimizer.param_groups]
            for module in module_tree.modules(self.engine):
                hook = module.register_forward_pre_hook(lambda *_: self.take_an_owed_step(), prepend=True)
                self._first_step.enter_context(hook)
        elif count == 2 and self.engine.global_rank == 0:
            _log.info("zero3_ckpt: as under DDP, gradients add up until the script calls optimizer.step().")
        elif count == PATIENCE:
            warnings.warn(
                f"The script has not called optimizer.step() in {PATIENCE} batches, which have trained nothing. From "
                "now on accelerator.backward takes each step, as on stock DeepSpeed. Call optimizer.step() after it.",
                Zero3CkptWarning,
                stacklevel=1,
            )
            self.engine.optimizer.zero_grad()
            self._owed_rates = []

    def take_an_owed_step(self) -> None:
        """The first batch has ended without a step, and nothing in the script will ask for one."""
        if not self._owed_rates or self._is_stepping or torch_internals.in_backward():
            return
        groups = self.engine.optimizer.param_groups
        scheduled = [group["lr"] for group in groups]
        has_moved_on = scheduled != self._owed_rates
        _set_rates(groups, self._owed_rates)
        self._step.keep_gradients()
        self._step_in_its_place()
        if has_moved_on:
            _set_rates(groups, scheduled)

    def _step_in_its_place(self) -> None:
        self._forget_the_owed_step()
        self._steps_in_its_place += 1
        self._take()

    def _forget_the_owed_step(self) -> None:
        self._owed_rates = None
        self._first_step.close()

    def _accepts_the_scripts_step(self) -> bool:
        if not self._script_steps and self._steps_in_its_place:
            if self._steps_in_its_place > _EARLY_STEPS:
                return False
            if self._batches_without_a_step > 1:
                raise Zero3CkptError(
                    f"The script's first optimizer.step() has come after {self._batches_without_a_step} batches. It "
                    "seemed to leave the steps to accelerator.backward, which has taken them, as on stock DeepSpeed. "
                    "If it accumulates by hand, call optimizer.step() once before the loop, where that changes no "
                    "weight. Otherwise call it after every backward, or never."
                )
        self._script_steps = True
        self._forget_the_owed_step()
        return True


def _set_rates(groups: list[dict[str, Any]], rates: list[Any]) -> None:
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
