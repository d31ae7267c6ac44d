"""Takes full-size gradients from autograd, averages them over the ranks, and adds them to DeepSpeed's shards.

A gradient from autograd may be an activation's gradient too, or be kept by a hook. So nothing here changes one in
place: each is copied into a buffer of this module's before anything is added to it or it is divided.
"""

from collections import defaultdict
from collections.abc import Hashable

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt._compat import engines, releases
from zero3_ckpt._compat.torch_internals import outside_modes, profiler_range
from zero3_ckpt._core.param import ShardedParam, weight_of
from zero3_ckpt._core.ranks.log import Collective
from zero3_ckpt._core.ranks.rank_check import RankCheck
from zero3_ckpt._core.self_check.gradients import GradientCheck
from zero3_ckpt._core.streams import Streams


class Reducer:
    """Owns one optimizer's gradients until they are reduced. Each is the sum of `.grad` and an entry in `partial`.

    `reduce` needs every rank, so `GradSync` reaches it through `Collectives`.
    """

    def __init__(
        self, optimizer: engines.Optimizer, streams: Streams, rank_check: RankCheck, observer: GradientCheck
    ) -> None:
        self.optimizer = optimizer
        self.observer = observer
        self._streams = streams
        self._rank_check = rank_check
        # Each trained weight's communication dtype, or None if it needs DeepSpeed's own reduction.
        self.dtypes = {
            weight_of(parameter): releases.own_reduction_dtype(optimizer, parameter)
            for parameter in engines.trained_parameters(optimizer)
        }
        self.partial: dict[ShardedParam, Tensor] = {}
        self.count = 0  # The reductions so far.
        # The weights that have a gradient in the shards, and those of them for which this rank has computed one.
        self.reduced: set[ShardedParam] = set()
        self.computed: set[ShardedParam] = set()

    def add_partial(self, weight: ShardedParam, gradient: Tensor) -> None:
        """Keeps a part of the weight's gradient apart from `.grad`."""
        self.observer.partial_added(weight, gradient)
        if weight in self.partial:
            self._streams.wait_for_gradients([self.partial[weight]])
            gradient = self.partial[weight] + gradient
        self.partial[weight] = gradient
        self._streams.gradient_written()

    @outside_modes
    def set_aside(self) -> None:
        """Takes what is waiting out of `.grad`, where zero_grad() would drop it."""
        for weight in self.dtypes:
            if (gradient := weight.parameter.grad) is not None:
                self._streams.wait_for_gradients([gradient])
                self.add_partial(weight, gradient)
                weight.parameter.grad = None

    def shards_cleared(self) -> None:
        """Call this when the optimizer has used or discarded the reduced gradients."""
        self.reduced.clear()
        self.computed.clear()

    @outside_modes
    def expect_assignment(self, weights: list[ShardedParam]) -> None:
        """The user's code is about to write these shards. DeepSpeed would overwrite one that it has not written."""
        if new := [weight for weight in weights if weight not in self.reduced]:
            with self._streams.reducing():
                for weight in new:
                    zeros = weight.parameter.new_zeros(weight.shard_size)
                    self.optimizer.partition_grads([weight.parameter], [zeros])
            self._streams.end_reduction()
        self.reduced.update(weights)
        self.computed.update(weights)
        self.observer.assigned(weights)

    def lacks_a_gradient(self) -> bool:
        """Whether there is a trained weight for which this rank has computed none in this step."""
        return len(self.computed) < len(self.dtypes)

    @outside_modes
    def drop(self) -> None:
        """Discards every gradient that has not been reduced."""
        self.observer.dropped()
        self.partial.clear()
        for weight in self.dtypes:
            weight.parameter.grad = None

    @outside_modes
    def reduce(self, weights: list[ShardedParam]) -> None:
        """Makes one reduce-scatter for each dtype. A weight without a gradient on this rank gets zeros."""
        self._rank_check.note(Collective.REDUCE, weights)
        self.count += 1
        self.reduced.update(weights)
        batches: dict[Hashable, list[ShardedParam]] = defaultdict(list)
        for weight in weights:
            if weight.size:
                batches[self.dtypes[weight], weight.parameter.dtype, weight.group].append(weight)
        # This wait comes once, or computation would wait for one dtype's reduction while it packs the next.
        self._streams.end_reduction()
        with self.observer.reducing(weights):
            for batch in batches.values():
                dtype = self.dtypes[batch[0]]
                with profiler_range(f"zero3_ckpt::reduce_scatter {batch[0].name}"):
                    if dtype is None:
                        self._reduce_in_deepspeed(batch)
                    else:
                        self._reduce_scatter(batch, self._pack(batch, dtype))

    def _take(self, weights: list[ShardedParam]) -> list[Tensor]:
        """Returns each weight's whole gradient so far, and forgets it."""
        gradients = []
        computed = set(weights)
        for weight in weights:
            gradient = weight.parameter.grad
            weight.parameter.grad = None
            if weight in self.partial:
                gradient = self._add(self.partial.pop(weight), gradient)
            elif gradient is None:
                gradient = zeros_for(weight)
                computed.remove(weight)
            gradients.append(gradient)
        self._streams.wait_for_gradients(gradients)
        self.computed.update(computed)
        return gradients

    def _add(self, part: Tensor, gradient: Tensor | None) -> Tensor:
        if gradient is None:
            return part
        self._streams.wait_for_gradients([part, gradient])
        return gradient + part

    def _pack(self, weights: list[ShardedParam], dtype: torch.dtype) -> Tensor:
        """Returns a row for each rank, which holds that rank's part of every gradient, padded as its shard is."""
        ranks = weights[0].ranks
        gradients = [gradient.reshape(-1) for gradient in self._take(weights)]
        rows = gradients[0].new_empty((ranks, sum([weight.shard_size for weight in weights])), dtype=dtype)
        return torch._chunk_cat(gradients, 0, ranks, out=rows)

    def _reduce_scatter(self, weights: list[ShardedParam], rows: Tensor) -> None:
        first = weights[0]
        own = rows[0] if first.ranks == 1 else rows.new_empty(rows.shape[1])
        with self._streams.reducing((rows, own)):
            if first.ranks > 1:
                rows.div_(first.ranks)  # Dividing first keeps a sum in fp16 from overflowing.
                comm.reduce_scatter_fn(own, rows.view(-1), group=first.group)
                self._streams.wait_if_first_collective()
            parameters = [weight.parameter for weight in weights]
            self.optimizer.partition_grads(parameters, own.split_with_sizes([w.shard_size for w in weights]))

    def _reduce_in_deepspeed(self, weights: list[ShardedParam]) -> None:
        for weight in weights:
            (gradient,) = self._take([weight])
            weight.set_grad(gradient.clone(memory_format=torch.contiguous_format))  # DeepSpeed divides it in place.
        with self._streams.reducing([weight.parameter.grad.detach() for weight in weights]):
            releases.reduce_in_deepspeed(self.optimizer, [weight.parameter for weight in weights])
            self._streams.wait_if_first_collective()


def zeros_for(weight: ShardedParam) -> Tensor:
    parameter = weight.parameter
    return torch.zeros(parameter.ds_shape, dtype=parameter.dtype, device=get_accelerator().current_device_name())
