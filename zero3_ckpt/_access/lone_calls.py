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
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.param import is_sharded, missing, weight_of
from zero3_ckpt._core.state import ModelState


def is_alone(state: ModelState, module: nn.Module) -> bool:
    """Call this before each outermost call."""
    weight = vars(state.weights[0].parameter).get(ACCESS) if state.weights else None
    if weight is None or not state.collectives.ranks_call_alike:
        return False
    peers = weight.peers
    may_be_alone = peers.may_be_alone and not torch.is_grad_enabled()
    if may_be_alone and _needs_other_ranks(state, module) and not peers.all_make_a_call():
        return True
    peers.progress.call_begins()
    return False


@outside_modes
def _needs_other_ranks(state: ModelState, module: nn.Module) -> bool:
    absent = missing(map(weight_of, filter(is_sharded, module_tree.parameters(module))))
    is_settled = state.prefetcher.cache.is_settled
    return any(not is_settled or weight.cached is None or weight.is_shard_written() for weight in absent)
