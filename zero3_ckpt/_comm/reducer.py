"""Takes full-size gradients from autograd, averages them over the ranks, and adds them to DeepSpeed's shards.

A gradient from autograd may be an activation's gradient too, or be kept by a hook. So nothing here changes one in
place: each is copied into a buffer of this module's before anything is added to it or it is divided.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from deepspeed import comm
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_ckpt import _torch
from zero3_ckpt._comm.digest import Collective, Digest
from zero3_ckpt._comm.observers import GradientObserver
from zero3_ckpt._comm.streams import Streams
from zero3_ckpt._weights import Weight


class Reducer:
    def __init__(
        self,
        optimizer: Any,
        streams: Streams,
        digest: Digest,
        observer: GradientObserver,
        dtypes: dict[Weight, torch.dtype | None],
        reduce_in_deepspeed: Callable[[list[Any]], None],
    ) -> None:
        """`dtypes` has each trained weight's communication dtype, or None if it needs DeepSpeed's own reduction."""
        self._optimizer, self._streams, self._digest = optimizer, streams, digest
        self._observer = observer
        self.dtypes, self._reduce_in_deepspeed = dtypes, reduce_in_deepspeed
        self.count = self.count_when_empty = 0  # The reductions so far, and up to when the shards were last cleared.
        self.shares: dict[Weight, Tensor] = {}  # Parts of gradients that are kept apart from `.grad`.

    def add_share(self, weight: Weight, share: Tensor) -> None:
        self._observer.share_added(weight, share)
        if weight in self.shares:
            self._streams.wait_for_gradients([self.shares[weight]])
            share = self.shares[weight] + share
        self.shares[weight] = share
        self._streams.gradient_written()

    @_torch.housekeeping
    def set_aside(self) -> None:
        """Takes what is waiting out of `.grad`, where zero_grad() would drop it."""
        for weight in self.dtypes:
            if (gradient := weight.parameter.grad) is not None:
                self._streams.wait_for_gradients([gradient])
                self.add_share(weight, gradient)
                weight.parameter.grad = None

    def drop(self) -> None:
        """Discards every gradient that has not been reduced."""
        self._observer.dropped()
        self.shares.clear()
        for weight in self.dtypes:
            weight.parameter.grad = None

    @_torch.housekeeping
    def reduce(self, weights: list[Weight]) -> None:
        """Makes one reduce-scatter for each dtype. A weight without a gradient on this rank gets zeros."""
        self._digest.note(Collective.REDUCE, weights)
        self.count += 1
        batches: dict[tuple[Any, ...], list[Weight]] = defaultdict(list)
        for weight in weights:
            if weight.size:
                batches[self.dtypes[weight], weight.parameter.dtype, weight.group] += [weight]
        # This wait comes once, or computation would wait for one dtype's reduction while it packs the next.
        self._streams.end_reduction()
        with self._observer.reducing(weights):
            for (dtype, *_), batch in batches.items():
                with _torch.profiler_range(f"zero3_ckpt::reduce_scatter {batch[0].name}"):
                    if dtype is None:
                        self._hand_over(batch)
                    else:
                        self._reduce_scatter(batch, self._pack(batch, dtype))

    def _take(self, weights: list[Weight]) -> list[Tensor]:
        gradients, shares = [weight.parameter.grad for weight in weights], self.shares
        present = [*gradients, *[shares[weight] for weight in weights if weight in shares]]
        self._streams.wait_for_gradients([gradient for gradient in present if gradient is not None])
        for index, weight in enumerate(weights):
            weight.parameter.grad = None
            if weight in shares:
                share = shares.pop(weight)
                gradients[index] = share if gradients[index] is None else gradients[index] + share
            elif gradients[index] is None:
                gradients[index] = zeros_for(weight)
        return gradients

    def _pack(self, weights: list[Weight], dtype: torch.dtype) -> Tensor:
        """Returns a row for each rank, which holds that rank's part of every gradient, padded as its shard is."""
        first = weights[0]
        gradients = [gradient.reshape(-1) for gradient in self._take(weights)]
        rows = gradients[0].new_empty((first.ranks, sum([weight.shard_size for weight in weights])), dtype=dtype)
        return torch._chunk_cat(gradients, 0, first.ranks, out=rows)

    def _reduce_scatter(self, weights: list[Weight], rows: Tensor) -> None:
        first = weights[0]
        own = rows[0] if first.ranks == 1 else rows.new_empty(rows.shape[1])
        with self._streams.reducing((rows, own)):
            if first.ranks > 1:
                rows.div_(first.ranks)  # Dividing first keeps a sum in fp16 from overflowing.
                comm.reduce_scatter_fn(own, rows.view(-1), group=first.group)
            parameters = [weight.parameter for weight in weights]
            self._optimizer.partition_grads(parameters, own.split_with_sizes([w.shard_size for w in weights]))

    def _hand_over(self, weights: list[Weight]) -> None:
        for weight in weights:
            (gradient,) = self._take([weight])
            set_grad(weight, gradient.clone(memory_format=torch.contiguous_format))  # DeepSpeed divides it in place.
        with self._streams.reducing([weight.parameter.grad.detach() for weight in weights]):
            self._reduce_in_deepspeed([weight.parameter for weight in weights])


def zeros_for(weight: Weight) -> Tensor:
    parameter = weight.parameter
    return torch.zeros(parameter.ds_shape, dtype=parameter.dtype, device=get_accelerator().current_device_name())


def set_grad(weight: Weight, gradient: Tensor) -> None:
    """torch insists on the parameter's present shape, which is empty unless it is gathered."""
    parameter = weight.parameter
    if parameter.shape == gradient.shape:
        parameter.grad = gradient
    else:
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.data = gradient
