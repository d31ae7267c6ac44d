"""Tells whether the caller runs under a non-reentrant checkpoint, and whether that is recomputing.

torch has no flag for either, so this looks at the Python stack. Which of torch's functions to look for is
learnt by running a tiny checkpoint, because their names and places change from release to release.
"""

import functools
import inspect
import sys
import traceback
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.checkpoint import DefaultDeviceType

from zero3_ckpt._compat.torch_internals import may_be_in_a_checkpoint


@functools.cache
def learn() -> tuple[CodeType, CodeType] | None:
    """The torch functions that run a region's forward and its recomputation, or None if they cannot be told apart."""
    stacks: list[list[CodeType]] = []

    def region(x: torch.Tensor) -> torch.Tensor:
        stacks.append([frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())])
        return x.exp()

    device_type = DefaultDeviceType.get_device_type()
    DefaultDeviceType.set_device_type("cpu")
    try:
        with torch.inference_mode(False), torch.enable_grad():
            x = torch.ones(1, device="cpu", requires_grad=True)
            y = _torchs_own(torch.utils.checkpoint.checkpoint)(region, x, use_reentrant=False, preserve_rng_state=False)
            # Reading a saved tensor recomputes it. A backward would also start autograd's threads, which break fork.
            getattr(y.grad_fn, "_saved_result", None)
    finally:
        DefaultDeviceType.set_device_type(device_type)
    if len(stacks) != 2:
        return None
    forward = [code for code in stacks[0] if code not in stacks[1]]
    recomputation = [code for code in stacks[1] if code not in stacks[0]]
    return (forward[0], recomputation[0]) if forward and recomputation else None


def _torchs_own(checkpoint: Any) -> Any:
    """Looks behind a library's replacement, such as ms-swift's, which overrides `use_reentrant`."""
    candidates = [checkpoint]
    for candidate in candidates:
        function = inspect.unwrap(getattr(candidate, "func", candidate))
        if inspect.isfunction(function):
            if function.__globals__ is vars(torch.utils.checkpoint):
                return function
            variables = inspect.getclosurevars(function)
            values = [*variables.nonlocals.values(), *variables.globals.values(), *(function.__defaults__ or ())]
            candidates += [value for value in values if callable(value) and value not in candidates]
    return checkpoint


class Checkpoints:
    """Finds the innermost checkpoint on the Python stack, for `Regions` and the diagnostics."""

    def __init__(self) -> None:
        learnt = learn()
        assert learnt is not None, "the preflight check has passed"
        self._forward, self._recomputation = learnt
        # A reentrant checkpoint is an autograd.Function, and hides any non-reentrant one further out.
        self._function_file = torch.autograd.function.__file__

    def forward_frame(self) -> FrameType | None:
        """The frame of the innermost checkpoint, if that is non-reentrant and in its original forward."""
        frame = self._innermost() if may_be_in_a_checkpoint() else None
        return frame if frame is not None and frame.f_code is self._forward else None

    def is_recomputing(self) -> bool:
        """Whether the innermost checkpoint is non-reentrant and is recomputing its region."""
        frame = self._innermost() if may_be_in_a_checkpoint() else None
        return frame is not None and frame.f_code is self._recomputation

    def is_reentrant(self) -> bool:
        """Whether the innermost checkpoint is reentrant, or any other autograd.Function."""
        frame = self._innermost()
        return frame is not None and frame.f_code.co_filename == self._function_file

    def is_inside_any_kind(self) -> bool:
        """Whether a checkpoint or an autograd.Function is running, with or without gradients."""
        return self._innermost() is not None

    def _innermost(self) -> FrameType | None:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            code = frame.f_code
            if code is self._forward or code is self._recomputation or code.co_filename == self._function_file:
                break
            frame = frame.f_back
        return frame
