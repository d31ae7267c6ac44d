"""Decides when DeepSpeed's prefetch trace starts over.

Stock restarts it at every engine call, so a step with two never matches its trace. Here it runs
on while the engine calls repeat those that led up to the last backward. Any other restarts it.
"""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from zero3_ckpt._calls import Calls
from zero3_ckpt._internals import autograd, zero
from zero3_ckpt._internals.shards import Shards
from zero3_ckpt._wrapping import wrap

MOST_CALLS_IN_A_STEP = 1024  # bounds the record through a long evaluation


class Prefetch:
    def __init__(self, undo: ExitStack, offload: zero.Offload, shards: Shards, calls: Calls) -> None:
        self._offload, self._shards, self._calls = offload, shards, calls
        self._expected: list[tuple[bool, bool]] = []
        self._seen: list[tuple[bool, bool]] = []
        self._matched = 0  # engine calls since the restart that were as expected
        self._called_since_step = False
        wrap(undo, offload.get_param_coordinator(), "reset_step", torch.compiler.disable(self._on_engine_call))

    def backward_ended(self) -> None:
        if self._seen:
            self._expected = self._seen if len(self._seen) < MOST_CALLS_IN_A_STEP else []
        self.start_over()

    def start_over(self) -> None:
        self._seen, self._matched = [], 0

    def stepped(self) -> None:
        if not self._called_since_step:
            self._shards.trace.forget()  # the blocks are driven from outside: a recording would never end
        self._called_since_step = False
        self.start_over()

    def _on_engine_call(self, restart: Callable[[], None]) -> None:
        if self._calls.frames or autograd.task_id() != autograd.NO_TASK:
            return
        self._calls.abandon_backward()
        self._called_since_step = True
        if not zero.is_hooked(self._offload):
            # Generation: ranks make different numbers of calls, and must still agree on when to restart.
            self.start_over()
            restart()
            return
        kind = (torch.is_grad_enabled(), self._offload.module.training)
        if len(self._seen) < MOST_CALLS_IN_A_STEP:
            self._seen.append(kind)
        if self._matched and self._expected[self._matched : self._matched + 1] == [kind]:
            self._matched += 1
        else:
            restart()
            self._matched = int(self._expected[:1] == [kind])
