"""Averages the gradients of trainable parameters that are in no optimizer, once the user's code asks for one.

Autograd leaves those in `.grad`, whole and this rank's own. Clipping by their norm would scale each rank's shards of
the other gradients by another factor.
"""

import itertools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from zero3_ckpt._access import peers
from zero3_ckpt._channel.channel import Channel
from zero3_ckpt._compat import engines
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core.context import agree
from zero3_ckpt._core.param import ShardedParam
from zero3_ckpt._optimizer.gradient_shards import GradientShards


class LeftOutGradients:
    """Those of one engine's model. A rank that reads one alone gets its own, as on stock."""

    def __init__(self, weights: Sequence[ShardedParam], channel: Channel, shards: GradientShards) -> None:
        self._weights = weights
        self._channel = channel
        self._shards = shards
        self._is_averaged = True
        self._unscaled: list[ShardedParam] = []

    @outside_modes
    def average_if_one_of_them(self, asked: ShardedParam) -> None:
        if self._is_averaged or not _is_left_out(asked) or not peers.runs_the_model(self._channel):
            return
        if not peers.try_to_meet(self._channel, "read gradients that no optimizer has").has_met():
            return
        self._is_averaged = True
        weights = list(filter(_is_left_out, self._weights))
        has_gradient = [weight.parameter.grad is not None and weight.parameter.grad.numel() > 0 for weight in weights]
        scale = self._shards.loss_scale()
        for weight in itertools.compress(weights, agree(asked.group, *has_gradient)):
            parameter = weight.parameter
            total = torch.zeros(parameter.ds_shape, dtype=torch.float32, device=engines.device())
            if parameter.grad is not None and parameter.grad.numel():
                total.copy_(parameter.grad)
            dist.all_reduce(total, group=weight.group)
            weight.set_grad(total.div_(weight.ranks * scale).to(parameter.dtype))
            if scale != 1:
                self._unscaled.append(weight)

    def before_backward(self) -> None:
        if self._unscaled:
            self._scale_again()

    @outside_modes
    def _scale_again(self) -> None:
        """Autograd is about to add gradients that have the loss scale."""
        for weight in self._unscaled:
            if weight.parameter.grad is not None:
                weight.parameter.grad.mul_(self._shards.loss_scale())
        self._unscaled.clear()

    def backward_finished(self) -> None:
        self._is_averaged = False


def _is_left_out(weight: ShardedParam) -> bool:
    return bool(weight.parameter.requires_grad and weight.size and not weight.trained_by)
