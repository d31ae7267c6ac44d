"""Decides which steps of an engine are checked, and reports the outcome. See [Note: the self-check]."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from zero3_ckpt import _log
from zero3_ckpt._core import readback
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.self_check.gradients import GradientCheck
from zero3_ckpt._core.self_check.projection import Projector
from zero3_ckpt._core.self_check.weights import WeightCheck
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning

INTERVAL = 1000  # After the first ones, one step in this many is checked.
# An evaluation or a generation may go on for ever. After this many calls in a row, one in `INTERVAL` is checked.
MOST_CALLS_IN_A_ROW = 32
MOST_BACKWARDS = 256  # An engine may also run backwards and never step. After this many, their results are read.


class SelfCheck:
    """The self-check of one model, with an optimizer or without. All ranks call its methods at the same points."""

    def __init__(
        self,
        first_steps: float,
        model: torch.nn.Module,
        weights: Sequence[ShardedParam],
        scratch_size: int,
        streams: Streams,
        rank_check: RankCheck,
        optimizer: Any = None,
        quantizes: bool = False,
    ) -> None:
        """`first_steps` is infinite for all. A model without an optimizer counts the steps of the other engines."""
        self._backend = str(dist.get_backend(rank_check.group))
        # On torch's fake backend no data moves, so the values mean nothing.
        self._first_steps = 0 if self._backend == "fake" else first_steps
        self._model_name = type(model).__name__
        self._rank_check = rank_check
        self._weight_count = len(weights)
        self._projector = Projector(weights, scratch_size)
        self.weights = WeightCheck(weights, self._projector, streams, rank_check, quantizes)
        self.gradients = None if optimizer is None else GradientCheck(optimizer, self._projector, streams, rank_check)
        self._own_steps = 0
        self._calls_in_a_row = 0
        self._backwards = 0  # Those that have begun since this engine's last step.
        self._steps_of_others_at_start = rank_check.log.steps
        self._is_verified = True  # Nothing has been recorded since the host last read the results.
        self._has_logged = False
        self._has_warned = False
        self._turn_on_or_off()

    def backward_began(self) -> None:
        if self._backwards and self._backwards % MOST_BACKWARDS == 0 and not self._rank_check.has_failed():
            self._verify_weights()
            self._verify_gradients()
        self._backwards += 1
        self._calls_in_a_row = 0
        self._turn_on_or_off()

    def call_ended(self, has_gathered: bool, is_evaluation: bool) -> None:
        """Follows an outermost forward that communicated. An evaluation's outputs are returned only if they are right.

        Ranks may differ in `is_evaluation`, so it decides only whether this rank waits for the results.
        """
        if has_gathered or self.weights.is_on:
            self._rank_check.note(Collective.CALL_CHECK)
            own_fault = self.weights.exchange() if self.weights.is_on else None
            if fault := self._rank_check.compare_after_call(own_fault, waits=is_evaluation):
                self._fail(self.weights.describe(fault))
            if is_evaluation and own_fault is not None and self.gradients is None:
                self._log_success()
        self._calls_in_a_row += 1
        self._turn_on_or_off()

    def before_step(self, is_own: bool) -> None:
        """Raises on every rank if a fault was found. `is_own` is False for another engine's step on these ranks."""
        if self._rank_check.has_failed():
            return  # That has been reported, and must not stop an engine that was made afterwards.
        self._verify_weights()
        if is_own and self.gradients is not None:
            # A step that overflows shows little, and with fp16 the first few usually do. So it does not count.
            if self._verify_gradients():
                self._own_steps += 1
            self.gradients.cleared()
            self._backwards = 0
        self._calls_in_a_row = 0
        self._turn_on_or_off()

    def _verify_weights(self) -> None:
        if self._is_verified:
            return
        (fault,) = self._rank_check.agree(readback.to_python(self.weights.exchange()))
        if fault:
            self._fail(self.weights.describe(fault))
        self._is_verified = True
        if self.gradients is None:
            self._log_success()

    def _verify_gradients(self) -> bool:
        """Returns False if some of them have overflowed."""
        if self.gradients is None or not self.gradients.is_on:
            return True
        own_fault, is_finite = self.gradients.verify()
        (fault,) = self._rank_check.agree(own_fault)
        if fault:
            self._fail(self.gradients.describe(fault))
        if self.gradients.imprecise is not None:
            self._warn_of_rounding(self.gradients.imprecise, self.gradients.compared[self.gradients.imprecise])
        elif is_finite:
            self._log_success()
        return is_finite

    def _warn_of_rounding(self, weight: ShardedParam, dtype: torch.dtype) -> None:
        if self._has_warned or dist.get_rank() != self._rank_check.ranks[0]:
            return
        self._has_warned = True
        warnings.warn(
            f"The self-check of {self._model_name} found that the gradient of {weight.name} is further from the ranks' "
            f"average than rounding usually takes it. A sum over {weight.ranks} ranks in {dtype} can lose that much, "
            'with the patch or without, so training goes on. Set "communication_data_type": "fp32" in the DeepSpeed '
            "config to keep the precision. The check can then also tell that loss from a fault.",
            Zero3CkptWarning,
            stacklevel=1,
        )

    def _turn_on_or_off(self) -> None:
        steps = self._own_steps
        if self.gradients is None:
            steps = self._rank_check.log.steps - self._steps_of_others_at_start
        checks_step = self._is_due(steps, self._first_steps)
        if self._backwards > MOST_BACKWARDS and self._first_steps != math.inf:
            checks_step = False
        self.weights.turn(checks_step and self._is_due(self._calls_in_a_row, MOST_CALLS_IN_A_ROW))
        if self.weights.is_on:
            self._is_verified = False
        if self.gradients is not None:
            self.gradients.is_on = checks_step

    def _is_due(self, count: int, first: float) -> bool:
        if self._first_steps in (0, math.inf):
            return self._first_steps > 0
        return count < first or (count + 1) % INTERVAL == 0

    def _fail(self, finding: str) -> NoReturn:
        self.weights.forget_fault()
        self._rank_check.fail(
            Zero3CkptError(
                f"The self-check of {self._model_name} failed {self._setting()}: {finding}. No weight has changed "
                "since the last step, and the engines on these ranks will take no other. Please report this, with this "
                "message, your DeepSpeed config and the output of `zero3-ckpt check`. ZERO3_CKPT=0 runs the job "
                "without the patch."
            )
        )

    def _setting(self) -> str:
        device = self._projector.device
        name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
        return f"on {name} over {self._backend}, with a world of {len(self._rank_check.ranks)}"

    def _log_success(self) -> None:
        if self._has_logged or dist.get_rank() != self._rank_check.ranks[0]:
            return
        self._has_logged = True
        weights = self.weights
        gradients = self.gradients
        exact = self._weight_count - len(weights.quantized | weights.on_fewer_ranks)
        found = [f"the gathers of {exact} weights equal their shards bit for bit"]
        if weights.quantized:
            found.append(f"{len(weights.quantized)} are quantized, and were only compared between the ranks")
        if weights.on_fewer_ranks:
            found.append(f"{len(weights.on_fewer_ranks)} experts were only checked to stay as they were gathered")
        if gradients is not None:
            found.append(f"the optimizer gets the average of autograd's gradients for {len(gradients.compared)}")
            if gradients.not_compared:
                found.append(f"{gradients.not_compared} are not compared, since DeepSpeed does more than average them")
        _log.info(
            f"zero3_ckpt: the self-check of {self._model_name} passed {self._setting()}: {'; '.join(found)}. "
            "This covers the patch's gathers and reductions in this step, and not your model, optimizer or data."
        )
