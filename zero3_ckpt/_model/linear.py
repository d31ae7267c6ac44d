"""Uses torch's own `linear` in place of DeepSpeed's wherever that costs no memory.

DeepSpeed's saves the parameter where torch's saves a view of it, which the patch frees anyway. It takes the host
several times as long. It also adds the bias in place, to a product that a selective checkpoint has cached, so the
recomputation adds the bias a second time.
"""

from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3, zero3_linear_wrap
from torch import Tensor

from zero3_ckpt._compat import torch_internals
from zero3_ckpt._core.param import RECORD
from zero3_ckpt._model.parameters import ATTACHMENT
from zero3_ckpt._patches import Shared, patch_item


def _prefer_torch(undo: ExitStack) -> None:
    # torch.compile traces an autograd function through its `apply`, which is about to be replaced.
    deepspeed_linear = torch.compiler.disable(LinearFunctionForZeroStage3.apply)

    def apply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if _suits_torch(weight):
            return torch._C._nn.linear(x, weight, bias)
        return deepspeed_linear(x, weight, bias)

    patch_item(undo, LinearFunctionForZeroStage3, "LinearFunctionForZeroStage3.apply", staticmethod(apply))
    # DeepSpeed has put this function in `F.linear`'s place for every model. TorchScript cannot compile what it calls.
    torch_internals.script_as_operator(zero3_linear_wrap, "aten::linear")


def _suits_torch(parameter: Any) -> bool:
    """The answer has to be the same in a checkpoint's forward and in its recomputation."""
    attachment = getattr(parameter, ATTACHMENT, None)
    if attachment is not None and not torch.is_grad_enabled() and not torch._C._is_any_autocast_enabled():
        return True  # Nothing is saved, and no cast is cached.
    if torch_internals.is_tracing():
        return True  # A trace that calls back into Python cannot be saved.
    if attachment is None and hasattr(parameter, "ds_id"):
        return _is_guarded(parameter)  # If not, it belongs to a stock engine.
    if not torch_internals.CAN_INSPECT_SAVED_TENSORS:
        return any(map(torch_internals.is_from_checkpoint, torch_internals.dispatch_modes()))
    if (hooks := torch_internals.saved_tensor_hooks()) is not None:
        return torch_internals.is_from_checkpoint(hooks[0])  # Other hooks may keep or copy the view.
    if attachment is None or not (attachment.weight.holders or parameter.ds_persist):
        return _is_guarded(parameter)  # No call holds it, so nothing would free a real view that torch saves.
    # Under autocast, torch would save a cast of the weight.
    return not torch._C._is_any_autocast_enabled() and not torch_internals.in_func_transform()


def _is_guarded(parameter: Any) -> bool:
    """torch saves a lazy view of such a parameter. See [Note: guarded parameters]."""
    weight = getattr(parameter, RECORD, None)
    return weight is not None and type(parameter) is not weight.plain_class


TORCH_LINEAR = Shared(_prefer_torch)
