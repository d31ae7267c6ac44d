"""Moves an engine's step out of accelerate's `backward`, to where the script calls `optimizer.step()`."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import zero3_ckpt
from zero3_ckpt._access.engine import GuardedEngine
from zero3_ckpt._compat import engines
from zero3_ckpt._core.gradients.step_state import Contents
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._frameworks.first_step import FirstStep
from zero3_ckpt._frameworks.script_source import Script
from zero3_ckpt._optimizer.clipping import Clipping

_ATTRIBUTE = "_zero3_ckpt_script_step"  # It is on the engine and on its ZeRO optimizer.


def will_be_patched(config: dict[str, Any]) -> bool:
    """For what has to be done before the engine exists."""
    return zero3_ckpt.is_installed() and config.get("zero_optimization", {}).get("stage") == 3


class ScriptStep:
    """Decides when one engine steps. It does nothing until accelerate has prepared that engine, and calls `adopt`."""

    def __init__(
        self, undo: ExitStack, engine: engines.Engine, state: ModelState, clipping: Clipping, guarded: GuardedEngine
    ) -> None:
        assert state.step is not None
        self.clipping = clipping
        self.engine = engine
        self._state = state
        self._step = state.step
        self._guarded = guarded
        self._is_adopted = False
        self._is_batch_complete: Callable[[], bool] = lambda: False
        self._is_in_backward = False
        self._is_stepping = False
        self._has_taken_a_step = False  # Since the script last called `engine.step`.
        self._is_from_accelerate = False  # The gradients come from `accelerator.backward`.
        self._has_seen_zero_grad = False  # Since the last backward.
        self._script_steps_the_engine = False
        self._accumulates_by_hand = False  # It has added a batch to one that accelerate took for complete.
        self._is_for_ddp = engine.client_optimizer is not None  # It does not count on the config to clip.
        self._ignored_steps = 0
        self._script: Script | None = None
        self.first_step = FirstStep(undo, engine, state.step, self._take)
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
        if self._script is None:
            self._script = Script()
            self._is_for_ddp = self._is_for_ddp and not self._script.leaves_clipping_to_deepspeed()
        follows_a_whole_batch = self._step.state.contents is Contents.WHOLE_BATCH
        is_dropped = self._step.is_discarding() or (self._has_seen_zero_grad and not ends_the_batch)
        # This takes a collective, so it must not depend on whether this rank has called zero_grad().
        is_bad = follows_a_whole_batch and self._has_skipped_a_bad_batch()
        if is_dropped or is_bad:
            self._step.discard()
        elif follows_a_whole_batch and ends_the_batch:
            self._accumulates_by_hand = True
        elif follows_a_whole_batch and self.first_step.script_has_asked:
            warnings.warn(
                "An accumulation has ended without optimizer.step(), so its gradients go on adding up. Inside "
                "accelerator.accumulate, call optimizer.step() after every backward.",
                Zero3CkptWarning,
                stacklevel=1,
            )
        self._has_seen_zero_grad = False
        self._is_in_backward = True
        try:
            result = backward()
        finally:
            self._is_in_backward = False
        self._is_from_accelerate = True
        if ends_the_batch:
            # Scripts read this flag before their step, and accelerate holds the scheduler for it even without a step.
            self.engine.optimizer.overflow = self._step.overflow is not None
            self.first_step.batch_ended(self._script)
        return result

    def _has_skipped_a_bad_batch(self) -> bool:
        """On stock, a script needs no `zero_grad()` to be rid of gradients that are not finite."""
        if self._accumulates_by_hand:
            return False
        return bool(self._step.overflow or self._step.views.find_overflow(even_without_a_scale=True))

    def zero_grad(self) -> None:
        """A script that runs the engine's own backward counts on this call to leave its gradients alone."""
        is_its_own = self._script_steps_the_engine and not self._is_from_accelerate
        if self.has_gradients() and self._is_batch_complete() and not is_its_own:
            self._has_seen_zero_grad = True
            self.engine.zero_grad()

    def step(self) -> None:
        """The script has called `step` on the optimizer that it gave to accelerate, or on the one that it got back."""
        if not self._is_adopted or self._is_stepping:
            return
        self.first_step.optimizer_step_called()
        if not self.has_gradients() or not self._is_batch_complete():
            return
        if not self._is_from_accelerate:
            if self._script_steps_the_engine:
                return
            if self._step.state.contents not in (Contents.WHOLE_BATCH, Contents.FOREIGN):
                self._ignore_step()
                return
        if self._step.overflow and not self._guarded.do_all_ranks_come_to("take a step", also_on_stock=True):
            self.zero_grad()  # Another rank has skipped it. See [Note: overflows].
            return
        self.clipping.ignores_a_default = self._is_for_ddp
        try:
            self._take()
        finally:
            self.clipping.ignores_a_default = False

    def before_load(self) -> None:
        """On stock, accelerate's backward leaves no finished batch behind, so a rollback starts without gradients."""
        self.first_step.take_owed_step()
        if self._is_from_accelerate and self._step.state.contents is Contents.WHOLE_BATCH:
            self._step.discard()

    def allows_engine_step(self) -> bool:
        """`engine.step` asks this. No step is taken inside accelerate's backward, and none is taken twice."""
        if self._is_in_backward:
            return False
        if not self._is_adopted or self._is_stepping:
            return True
        self._script_steps_the_engine = True
        self.first_step.script_asks_for_a_step()
        is_repeated = self._has_taken_a_step and not self.has_gradients()
        self._has_taken_a_step = False
        return not is_repeated

    def stepped(self) -> None:
        """The ZeRO optimizer has stepped, whoever called it."""
        if not self._is_stepping:
            self.first_step.script_asks_for_a_step()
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
                "DeepSpeed where an accumulation ends. Call accelerator.backward(loss) in place of loss.backward(), "
                "on an Accelerator that has prepared no other model."
            )


def script_step_of(accelerator: Any) -> ScriptStep | None:
    wrapper = getattr(accelerator, "deepspeed_engine_wrapped", None)
    return None if wrapper is None else ScriptStep.of(wrapper.engine)
