"""Lets one rank call the model alone, as a script does to validate, and sentence-transformers for its model card.

Asking the other ranks before every call would slow evaluation and generation. So a rank asks only before a call without
gradients that follows a use of the weights outside any call, and before one inside a GatheredParameters with a modifier
rank, where a loader's rank 0 may evaluate a parametrization. Under accelerate it also asks before the first call
without gradients after a step that had none. If the others have gone on to anything but such a call, the engine stays
out of this one, and the guarded parameters serve it.
"""

import torch
from torch import nn

from zero3_ckpt import _log
from zero3_ckpt._access import peers
from zero3_ckpt._access.weight import modifier_block
from zero3_ckpt._channel.channel import Channel, channel_of
from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.param import ShardedParam, is_sharded, missing, weight_of
from zero3_ckpt._core.state import ModelState
from zero3_ckpt._switches import UNEVEN_RANKS


class LoneCalls:
    """One model's hooks ask this before each outermost call."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._ranks = state.gatherer.rank_check.ranks
        self._topic = self._usual_topic = f"call the model that has weight number {state.weights[0].index}"
        self._training_topic = f"{self._topic} to train it"
        self._evaluated_in_step = -2
        self._has_advised = False

    def is_alone(self, module: nn.Module) -> bool:
        channel = channel_of(self._ranks)
        begins_to_validate = self._state.may_validate_alone and self._begins_to_validate(module)
        may_be_alone = modifier_block.depth or (channel.progress.may_be_alone and not torch.is_grad_enabled())
        if (may_be_alone or begins_to_validate) and self._lacks_other_ranks(module, channel):
            if begins_to_validate and not self._has_advised:
                self._has_advised = True
                _log.info(
                    f"zero3_ckpt: rank {channel.rank} calls the model alone. That is slow, since it fetches each "
                    f"weight over TCP, and the other ranks may time out. Set {UNEVEN_RANKS}=1 to make it fast."
                )
            return True
        channel.progress.call_begins(self._topic)
        return False

    def call_ended(self) -> None:
        """A call that started no collective must not be taken for the one that another rank is about to make."""
        progress = channel_of(self._ranks).progress
        if progress.latest_call == [self._topic, progress.position()]:
            progress.latest_call = None

    def _begins_to_validate(self, module: nn.Module) -> bool:
        if torch.is_grad_enabled():
            self._topic = self._training_topic if module.training else self._usual_topic
            return False
        self._topic = self._usual_topic
        assert self._state.step is not None
        previous, self._evaluated_in_step = self._evaluated_in_step, self._state.step.count
        return self._evaluated_in_step > previous + 1

    @outside_modes
    def _lacks_other_ranks(self, module: nn.Module, channel: Channel) -> bool:
        """Whether the call needs the other ranks, and they are not making it."""
        if not self._state.collectives.ranks_call_alike:
            return False
        cache = self._state.prefetcher.cache
        absent = missing(map(weight_of, filter(is_sharded, module_tree.parameters(module))))
        if cache.is_settled:
            if any(map(ShardedParam.is_shard_written, [weight for weight in absent if weight.cached is not None])):
                return not cache.unsettle_if_all_come()
            absent = [weight for weight in absent if weight.cached is None]
        if not absent:
            return False
        outcome = peers.try_to_meet(channel, self._topic, also_on_stock=True)
        # If the channel is broken, the call goes ahead as it would on stock.
        channel.progress.may_be_alone = not (outcome.has_met() or outcome.others_call or outcome.has_lost_contact)
        return channel.progress.may_be_alone
