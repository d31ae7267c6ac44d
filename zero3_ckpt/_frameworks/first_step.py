"""Waits for a script's first `optimizer.step()`, and steps in the place of a script that never asks for one."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from zero3_ckpt import _log
from zero3_ckpt._compat import engines, module_tree, torch_internals
from zero3_ckpt._core.gradients.step import Step
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._frameworks.script_source import Script
from zero3_ckpt._switches import SCRIPT_STEPS, is_on

PATIENCE = 128  # The batches that may go by before it.
_EARLY_STEPS = 1000  # After this many steps, a stray `optimizer.step()` is no reason to end a run.


class FirstStep:
    """If the script's source shows no step to come, its first step is *owed*.

    That one waits for the next forward or save, in case the source has misled. Later ones are taken in backward.
    """

    def __init__(self, undo: ExitStack, engine: engines.Engine, step: Step, take_step: Callable[[], None]) -> None:
        self.script_has_asked = is_on(SCRIPT_STEPS, default=False)
        self._engine = engine
        self._step = step
        self._take_step = take_step
        self._batches = 0
        self._is_in_doubt = False  # Two batches have gone by, and the source shows no step at all.
        self._steps_in_its_place = 0
        self._has_given_up = not is_on(SCRIPT_STEPS, default=True)
        self._owed_with_options: list[dict[str, Any]] | None = None
        self._hooks = undo.enter_context(ExitStack())

    def batch_ended(self, script: Script) -> None:
        if self.script_has_asked:
            return
        self._batches += 1
        if self._batches == 2 and not self._has_given_up:
            self._is_in_doubt = script.lacks_an_optimizer_step()
        if self._has_given_up or self._owed_with_options is not None:
            self._step_in_its_place()
        elif self._batches == 1 and not script.may_step_later():
            self._owed_with_options = self._options()
            for module in module_tree.modules(self._engine):
                hook = module.register_forward_pre_hook(lambda *_: self.take_owed_step(), prepend=True)
                self._hooks.enter_context(hook)
        elif self._batches == 2 and self._engine.global_rank == 0:
            _log.info(
                "zero3_ckpt: no step yet. As under DDP, weights change only when the script calls optimizer.step()."
            )
        elif self._batches == PATIENCE:
            warnings.warn(
                f"The script has not called optimizer.step() in {PATIENCE} batches, which have trained nothing. From "
                "now on accelerator.backward takes each step, as on stock DeepSpeed. To have that from the start, set "
                f"{SCRIPT_STEPS}=0. If the script accumulates over more batches, set it to 1.",
                Zero3CkptWarning,
                stacklevel=1,
            )
            self._step.discard()
            self._has_given_up = True

    def take_owed_step(self) -> None:
        """Takes an owed step as it would have been in backward, before any scheduler or `zero_grad()` acted."""
        owed = self._owed_with_options
        if owed is None or torch_internals.in_backward():
            return
        scheduled = [
            {name: value for name, value in now.items() if value is not before.get(name)}
            for now, before in zip(self._options(), owed, strict=True)
        ]
        self._set_options(owed)
        self._step.keep_gradients()
        self._step_in_its_place()
        self._set_options(scheduled)

    def before_save(self) -> None:
        self.take_owed_step()
        if self._is_in_doubt and not (self.script_has_asked or self._has_given_up):
            raise Zero3CkptError(
                f"This would save an untrained model: the script has run {self._batches} batches, and has not called "
                f"optimizer.step(). Set {SCRIPT_STEPS}=0 if it leaves the steps to DeepSpeed, and 1 if it takes them "
                "later."
            )

    def optimizer_step_called(self) -> None:
        """One before any batch says nothing, since scripts make it to silence a scheduler's warning."""
        is_left_to_backward = self._steps_in_its_place > _EARLY_STEPS or not is_on(SCRIPT_STEPS, default=True)
        if self.script_has_asked or not self._batches or is_left_to_backward:
            return
        if self._has_given_up:
            message = (
                f"The script's first optimizer.step() has come after {self._batches} batches. It seemed to leave the "
                "steps to accelerator.backward, which has taken them early, as on stock DeepSpeed. Set "
                f"{SCRIPT_STEPS}=1 to step only at optimizer.step(), or 0 to step only in backward."
            )
            if self._batches > 1:
                raise Zero3CkptError(message)
            warnings.warn(message, Zero3CkptWarning, stacklevel=1)
        self.script_asks_for_a_step()

    def script_asks_for_a_step(self) -> None:
        """It may do so through the optimizer or through the engine."""
        self.script_has_asked = True
        self._forget_the_owed_step()

    def _step_in_its_place(self) -> None:
        self._forget_the_owed_step()
        self._has_given_up = True
        self._steps_in_its_place += 1
        self._take_step()

    def _forget_the_owed_step(self) -> None:
        self._owed_with_options = None
        self._hooks.close()

    def _options(self) -> list[dict[str, Any]]:
        return [dict(group) for group in self._engine.optimizer.param_groups]

    def _set_options(self, options: list[dict[str, Any]]) -> None:
        for group, values in zip(self._engine.optimizer.param_groups, options, strict=True):
            group.update(values)
