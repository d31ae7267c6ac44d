"""Uses torch's own `linear` in place of DeepSpeed's wherever that costs no memory.

DeepSpeed's saves the parameter where torch's saves a view of it, which the patch frees anyway. It takes the host
several times as long. It also adds the bias in place, to a product that a selective checkpoint has cached, so the
recomputation adds the bias a second time.
"""

from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._weights import RECORD, OnTouch
from zero3_ckpt._wrapping import Shared


def _prefer_torch(undo: ExitStack) -> None:
    # torch.compile traces an autograd function through its `apply`, which is about to be replaced.
    deepspeed_linear = torch.compiler.disable(LinearFunctionForZeroStage3.apply)

    def apply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if _suits_torch(weight):
            return torch._C._nn.linear(x, weight, bias)
        return deepspeed_linear(x, weight, bias)

    LinearFunctionForZeroStage3.apply = staticmethod(apply)
    undo.callback(delattr, LinearFunctionForZeroStage3, "apply")


def _suits_torch(parameter: Any) -> bool:
    """The answer has to be the same in a checkpoint's forward and in its recomputation."""
    if OnTouch.is_on():
        return True  # The mode cannot see into DeepSpeed's.
    weight = getattr(parameter, RECORD, None)
    if hasattr(parameter, "ds_id") and (weight is None or not weight.runtimes):
        return False  # It belongs to a stock engine.
    if not _torch.CAN_INSPECT_SAVED_TENSORS:
        return any(map(_torch.is_from_checkpoint, _torch.dispatch_modes()))
    if (hooks := _torch.saved_tensor_hooks()) is not None:
        return _torch.is_from_checkpoint(hooks[0])  # Other hooks may keep or copy the view.
    # Under autocast, torch would save a cast of the weight.
    is_freed = weight is not None and (weight.holders or parameter.ds_persist)
    return bool(is_freed) and not torch._C._is_any_autocast_enabled() and not _torch.in_func_transform()


TORCH_LINEAR = Shared(_prefer_torch)
