"""Full-size gradients, from autograd to DeepSpeed's reduce bucket."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from zero3_ckpt import _torch
from zero3_ckpt._deepspeed import engines, legacy
from zero3_ckpt._deepspeed.parameters import Parameters
from zero3_ckpt._deepspeed.patches import Patch
from zero3_ckpt._deepspeed.streams import Streams
from zero3_ckpt._errors import ungathered_use
from zero3_ckpt._schedule.digest import Collective, Digest
from zero3_ckpt._weights import Weight

# Each trained parameter has the patch's hook before accumulation. After it comes DeepSpeed's, or else the patch's.
_EXPECTED_HOOKS = 2


class ArrivalListener(Protocol):
    def arriving(self) -> None: ...
    def arrived(self, weight: Weight) -> None: ...


class Buckets:
    def __init__(
        self,
        undo: ExitStack,
        optimizer: engines.Optimizer,
        parameters: Parameters,
        streams: Streams,
        digest: Digest,
        listener: ArrivalListener,
    ) -> None:
        self._optimizer, self._parameters, self._streams = optimizer, parameters, streams
        self._digest, self._listener = digest, listener
        trained = [p for group in optimizer.fp16_groups for p in group if p.requires_grad]
        self.trained = sorted(map(parameters.weight_of, trained), key=lambda weight: weight.index)
        self.needs_whole_gradients = bool(getattr(optimizer, "use_muon", False))
        self.reductions = 0
        self._in_bucket: set[Weight] = set()
        self._is_adding = False
        # These need an input with a gradient, and one call. The close of each call takes their place.
        for handle in optimizer._leaf_module_hooks:
            handle.remove()
        for weight in self.trained:
            parameter = weight.parameter
            undo.enter_context(parameter.register_hook(unserializable_hook(partial(self._arriving, weight))))
            if self.is_in_leaf_module(weight):
                undo.enter_context(parameter.register_post_accumulate_grad_hook(lambda p: self._accumulated(p)))
        legacy.repair_optimizer(undo, optimizer, streams, trained)
        Patch.REDUCE.apply(undo, optimizer, self._reduce)
        Patch.REDUCE_BUCKET.apply(undo, optimizer, self._reduce_bucket)

    @staticmethod
    def is_in_leaf_module(weight: Weight) -> bool:
        return hasattr(weight.parameter, "ds_z3_leaf_module")

    @staticmethod
    def has_users_hooks(weight: Weight) -> bool:
        return _torch.gradient_hook_count(weight.parameter) > _EXPECTED_HOOKS

    def share_computed(self, earlier: Tensor | None) -> None:
        """A node has computed part of a call's gradient, and is about to add it to the `earlier` parts."""
        if earlier is not None:
            self._streams.wait_for_gradients()
            self._streams.mark_in_use([earlier])
        self._streams.gradient_written()

    def add_share(self, weight: Weight, share: Tensor) -> None:
        """Adds one call's gradient to `.grad`, as autograd would have."""
        parameter = weight.parameter
        self._streams.wait_for_gradients()
        self._streams.mark_in_use([share])
        if parameter.grad is None:
            # This has to be a copy: the share may be an activation's gradient too, and DeepSpeed divides in place.
            _set_grad(parameter, share.detach().clone(memory_format=torch.contiguous_format))
        else:
            self._before_adding_in_place(weight)
            parameter.grad.add_(share.detach())
        self._after_writing(weight)

    def add(self, weights: list[Weight]) -> None:
        """Puts each gradient into the bucket, with zeros for a missing one. DeepSpeed reduces a full bucket."""
        reduce = getattr(self._optimizer, Patch.REDUCE.method)
        self._streams.wait_for_gradients()
        for weight in weights:
            if weight in self._in_bucket:
                continue  # Its new gradient was added in place.
            parameter = weight.parameter
            if parameter.grad is None:
                _set_zero_grad(parameter)
            self._streams.make_reduction_wait()
            self._is_adding = True
            try:
                reduce(parameter)
            finally:
                self._is_adding = False
            # DeepSpeed declines while a tiled layer or coalesce_grad_reduction is still collecting.
            if any([bucket[-1] is parameter for bucket in legacy.bucket_contents(self._optimizer) if bucket]):
                self._in_bucket.add(weight)

    def is_empty(self) -> bool:
        return not self._in_bucket

    def drop(self) -> None:
        """Discards every gradient that has not been reduced."""
        self._streams.wait_for_bucket()
        for weight in self.trained:
            weight.parameter.grad = None
        for bucket in legacy.bucket_contents(self._optimizer):
            bucket.clear()
        for bucket in getattr(self._optimizer, "ipg_buckets", {}).values():
            bucket.elements = 0
        self._in_bucket.clear()

    def _arriving(self, weight: Weight, gradient: Tensor | None) -> None:
        parameter = weight.parameter
        if gradient is None or not parameter.requires_grad or _torch.in_autograd_grad():
            return
        if gradient.shape != parameter.ds_shape:
            raise ungathered_use([weight.name])
        self._listener.arriving()
        if parameter.grad is not None:
            self._before_adding_in_place(weight)
        elif parameter.shape != parameter.ds_shape:
            # No open call holds it. Autograd would shape the gradient like the empty parameter, unless it can add.
            _set_zero_grad(parameter)

    def _accumulated(self, parameter: Any) -> None:
        if parameter.grad is not None:
            weight = self._parameters.weight_of(parameter)
            self._after_writing(weight)
            self._listener.arrived(weight)

    def _before_adding_in_place(self, weight: Weight) -> None:
        if weight in self._in_bucket:
            self._streams.wait_for_bucket()
        self._streams.wait_for_gradients()
        self._streams.mark_in_use([weight.parameter.grad])

    def _after_writing(self, weight: Weight) -> None:
        self._streams.gradient_written()
        if weight in self._in_bucket:
            self._streams.make_reduction_wait()

    def _reduce(self, reduce: Callable[[Any], None], parameter: Any) -> None:
        if self._is_adding:
            reduce(parameter)
        elif _torch.in_backward():
            self._accumulated(parameter)  # DeepSpeed's hook calls this. See [Note: when gradients are reduced].
        elif parameter.grad is not None:
            self.add([self._parameters.weight_of(parameter)])

    def _reduce_bucket(self, reduce_bucket: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        weights = [self._parameters.weight_of(p) for p in legacy.bucket_being_reduced(self._optimizer, *args, **kwargs)]
        if weights:
            indices = [weight.index for weight in weights]
            # DeepSpeed sorts a bucket before a reduce-scatter, but not before an all-reduce.
            self._digest.note(Collective.REDUCE, sorted(indices) if self._optimizer.reduce_scatter else indices)
            self._in_bucket.difference_update(weights)
            self.reductions += 1
        reduce_bucket(*args, **kwargs)


def _set_zero_grad(parameter: Any) -> None:
    _set_grad(parameter, torch.zeros(parameter.ds_shape, dtype=parameter.dtype, device=engines.device()))


def _set_grad(parameter: Any, gradient: Tensor) -> None:
    """torch insists on the parameter's present shape, which is empty unless it is gathered."""
    if parameter.shape == gradient.shape:
        parameter.grad = gradient
    else:
        parameter.grad = torch.empty_like(parameter)
        parameter.grad.data = gradient
