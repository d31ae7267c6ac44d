"""Lets a rank that saves alone also call the model, as sentence-transformers does for its model card.

Asking the other ranks before every call would slow evaluation and generation. So a rank asks only before a call without
gradients that follows a use of the weights outside any call. If the others have gone on to anything but a call, the
engine stays out of this one, and the guarded parameters serve it. Their call may have gradients, since ranks are
allowed to differ in that.
"""

import torch
from torch import nn

from zero3_ckpt._access.weight import ACCESS
from zero3_ckpt._compat import module_tree
from zero3_ckpt._core.param import NOT_AVAILABLE
from zero3_ckpt._core.state import ModelState


def is_alone(state: ModelState, module: nn.Module) -> bool:
    """Call this before each outermost call."""
    weight = vars(state.weights[0].parameter).get(ACCESS) if state.weights else None
    if weight is None or not state.collectives.ranks_call_alike:
        return False
    peers = weight.peers
    if peers.may_be_alone and not torch.is_grad_enabled():
        needs_others = any(
            getattr(parameter, "ds_status", None) is NOT_AVAILABLE for parameter in module_tree.parameters(module)
        )
        if needs_others and not peers.all_make_a_call():
            return True
    peers.progress.call_begins()
    return False
