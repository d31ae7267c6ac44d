"""Lets a rank that saves alone also call the model, as sentence-transformers does for its model card.

Asking the other ranks before every call would slow evaluation and generation. So a rank asks only before a call without
gradients that follows a use of the weights outside any call. If the others have gone on to anything but a call, the
engine stays out of this one, and the guarded parameters serve it. Their call may have gradients, since ranks are
allowed to differ in that.
"""

import torch
from torch import nn

from zero3_ckpt._access.peers import Peers
from zero3_ckpt._access.weight import ACCESS
from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.param import ShardedParam, is_sharded, missing, weight_of
from zero3_ckpt._core.state import ModelState


def is_alone(state: ModelState, module: nn.Module) -> bool:
    """Call this before each outermost call."""
    if (peers := _peers_of(state)) is None:
        return False
    if peers.may_be_alone and not torch.is_grad_enabled() and _lacks_other_ranks(state, module, peers):
        return True
    peers.progress.call_begins()
    return False


def call_ended(state: ModelState) -> None:
    if (peers := _peers_of(state)) is not None:
        peers.progress.call_ended()


def _peers_of(state: ModelState) -> Peers | None:
    weight = vars(state.weights[0].parameter).get(ACCESS) if state.weights else None
    return weight.peers if weight is not None and state.collectives.ranks_call_alike else None


@outside_modes
def _lacks_other_ranks(state: ModelState, module: nn.Module, peers: Peers) -> bool:
    """Whether the call needs the other ranks, and they are not making it."""
    cache = state.prefetcher.cache
    absent = missing(map(weight_of, filter(is_sharded, module_tree.parameters(module))))
    if cache.is_settled:
        if any(map(ShardedParam.is_shard_written, [weight for weight in absent if weight.cached is not None])):
            return not cache.unsettle_if_all_come()
        absent = [weight for weight in absent if weight.cached is None]
    return bool(absent) and not peers.all_make_a_call()
