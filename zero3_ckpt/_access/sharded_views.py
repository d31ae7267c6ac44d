"""Lazy views of sharded tensors, whose operators act on the shards where they can. See [Note: sharded tensors]."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zero3_ckpt._access import views
from zero3_ckpt._access.expressions import Computed, Stored, Values, own_part
from zero3_ckpt._access.views import LazyView, Source
from zero3_ckpt._access.weight import ACCESS
from zero3_ckpt._compat import subclasses
from zero3_ckpt._compat.subclasses import Operator, map_instances
from zero3_ckpt._compat.torch_internals import outside_modes
from zero3_ckpt._core import bits, readback

_aten = torch.ops.aten
# Each of these gives the result for a tensor if it is applied to the results for its shards.
_REDUCTIONS = (_aten.sum.default, _aten.max.default, _aten.min.default, _aten.any.default, _aten.all.default)
# torch does not tag these as pointwise, but each element that they write depends on no other of that tensor.
_ELEMENTWISE_WRITES = ("zero_", "fill_", "copy_", "masked_fill_", "index_put_", "index_fill_", "index_add_")
_FOREACH = ("_foreach_mul_", "_foreach_div_", "_foreach_clamp_min_", "_foreach_clamp_max_", "_foreach_zero_")


class ShardedSource(Source):
    """What the views of one sharded tensor share. A write changes `values`, or gathers them into `old_values`."""

    def __init__(
        self, values: Values, dtype: torch.dtype, device: torch.device, owner: tuple[Any, str] | None = None
    ) -> None:
        self.sharded = values.weight
        layout = torch.empty(self.sharded.parameter.ds_shape, dtype=dtype, device="meta")
        super().__init__(vars(self.sharded.parameter)[ACCESS], layout, device)
        self.values = values
        self.owner = owner  # The `ShardedTensors` and the key that a write is to reach, if there are any.

    def new_view(self, shape: torch.Size | None = None) -> "ShardedView":
        view: Any = ShardedView(self, self.layout if shape is None else self.layout.view(shape), self.device)
        view.is_the_tensor = True
        return view

    def values_at_hand(self) -> Tensor | None:
        return self.old_values

    @outside_modes
    def read(self, device: torch.device | None = None) -> Tensor:
        values = self.values.whole() if self.old_values is None else self.old_values
        return readback.to_device(values.to(self.layout.dtype), device or self.device)

    @contextmanager
    def editing(self, needs_others: bool = True) -> Iterator[Tensor]:
        """Without `needs_others`, only this rank's elements of the result are right, and no other is gathered."""
        if self.owner is None:
            self.old_values = self.read().clone()
            yield self.old_values
            return
        owner, key = self.owner
        if needs_others:
            whole = self.read().clone()
        else:
            whole = torch.zeros(self.sharded.size, dtype=self.layout.dtype, device=self.device)
            own_part(self.sharded, whole).copy_(readback.to_device(self.values.shard(), self.device))
        yield whole
        owner.store({key: whole})

    def copy_on_host(self) -> Tensor:
        return self.read(torch.device("cpu")).clone()

    def memory(self, is_filled: bool) -> Tensor:
        self._memory = self.read().clone()  # Whoever asks for an address needs it to stay valid.
        return self._memory


class ShardedView(LazyView):
    """A gradient or an optimizer's state, a view of one, or a result of elementwise operators on such tensors."""

    source: ShardedSource
    is_the_tensor = False  # It is `.grad` itself, say, so that an assignment to its `.data` changes the gradient.

    @classmethod
    def __torch_dispatch__(cls, operator: Operator, _: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for shortcut in (_for_each, _reduce, _defer, _write_own_elements):
            if (result := shortcut(operator, args, kwargs)) is not NotImplemented:
                return result
        return views.dispatch(operator, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if self.is_the_tensor and self.shape == values.shape:
            self.copy_(values.detach())
        else:
            Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def is_lazy_whole(self) -> bool:
        """Whether it has all elements of an expression, in their order."""
        source = self.source
        if not isinstance(source, ShardedSource) or source.old_values is not None:
            return False
        return self.numel() == source.sharded.size and self.is_contiguous() and self.dtype == source.layout.dtype


def _is_lazy_whole(value: Any) -> bool:
    return isinstance(value, ShardedView) and value.is_lazy_whole()


def _for_each(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    name = subclasses.name_of(operator)
    if name not in (*_FOREACH, "_foreach_norm"):
        return NotImplemented
    results = []
    for index, tensor in enumerate(args[0]):
        others = [value[index] if isinstance(value, list | tuple) else value for value in args[1:]]
        if name == "_foreach_norm":
            results.append(torch.linalg.vector_norm(tensor, *others[:1], dtype=others[1] if others[1:] else None))
        else:
            getattr(tensor, name.removeprefix("_foreach_"))(*others)
    return results or None


@outside_modes
def _reduce(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Has the ranks exchange one number, if all of them ask for it."""
    view: Any = args[0] if args else None
    is_norm = operator is _aten.linalg_vector_norm.default and (len(args) < 3 or args[2:] == (None,))
    if not (is_norm or operator in (*_REDUCTIONS, _aten.mean.default)) or not _is_lazy_whole(view):
        return NotImplemented
    values, weight, order = view.source.values, view.source.sharded, args[1:2]
    if view.is_complex() or order == (0,):
        return NotImplemented
    like = operator(torch.ones(1, dtype=view.dtype, device="cpu"), *order, **kwargs)
    if is_norm and isinstance(values, Stored) and values.can_grow():
        norm = values.owner.norm(values.key, float(order[0]) if order else 2.0)
        if norm is not None:
            return readback.to_device(norm, view.device).to(like.dtype, copy=True)
    if not values.owner.all_read(weight, (str(operator), order, repr(values))):
        return NotImplemented
    combine = _aten.sum.default if operator is _aten.mean.default else operator
    shard = values.shard() if weight.own_size else torch.ones(1, dtype=view.dtype, device="cpu")
    own = combine(shard.float() if shard.itemsize == 2 else shard, *order).double().reshape(1)
    parts = bits.all_gather(own, weight.group)[: math.ceil(weight.size / weight.shard_size), 0]
    result = combine(parts, *order) / (weight.size if operator is _aten.mean.default else 1)
    return readback.to_device(result, view.device).to(like.dtype)


@outside_modes
def _defer(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Extends an expression by an operator whose other tensors are scalars or are sharded alike."""
    name = subclasses.name_of(operator)
    is_elementwise = torch.Tag.pointwise in operator.tags or name in ("_to_copy", *_ELEMENTWISE_WRITES[:3])
    if not is_elementwise or name == "clone" or len(operator._schema.returns) != 1 or "out" in kwargs:
        return NotImplemented
    tensors: list[Any] = []
    map_instances(Tensor, tensors.append, (args, kwargs))
    lazy = [tensor for tensor in tensors if isinstance(tensor, LazyView) or tensor.dim()]
    is_write = operator._schema.is_mutable
    if not all(_is_lazy_whole(view) and _fits(view, lazy[0]) for view in lazy) or (is_write and lazy[0] is not args[0]):
        return NotImplemented
    first = lazy[0]
    # This checks the arguments now, and finds the result's dtype, at no cost to the device.
    empty_args, empty_kwargs = map_instances(LazyView, _empty, (args, kwargs))
    like = operator(*empty_args, **empty_kwargs)
    if name == "_to_copy":
        if like.device != first.device and not first.source.values.owner.moves_lazily:
            return NotImplemented
        kwargs = {"dtype": like.dtype}
    operands, options = map_instances(Tensor, _operand, (args, kwargs))
    result = Computed(operator, operands, options, [view.source.values for view in lazy])
    if is_write:
        first.source.values = result
        return first
    return ShardedSource(result, like.dtype, like.device).new_view(first.shape)


def _fits(view: Any, first: Any) -> bool:
    is_sharded_alike = view.shape == first.shape and view.source.sharded.group is first.source.sharded.group
    return is_sharded_alike and view.source.values.can_grow()


def _empty(view: LazyView) -> Tensor:
    return torch.empty(0, dtype=view.dtype, device=view.device)


def _operand(tensor: Tensor) -> Any:
    return tensor.source.values if isinstance(tensor, ShardedView) else tensor.clone()


def _write_own_elements(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Applies a mask, say. Each rank needs only its own elements of the gradient for that."""
    is_elementwise = torch.Tag.pointwise in operator.tags or subclasses.name_of(operator) in _ELEMENTWISE_WRITES
    lazy: list[Any] = []
    map_instances(LazyView, lazy.append, (args, kwargs))
    if not (is_elementwise and operator._schema.is_mutable) or "out" in kwargs or len(lazy) > 1:
        return NotImplemented
    view = lazy[0]
    if view is not args[0] or not isinstance(view.source, ShardedSource) or view.source.owner is None:
        return NotImplemented
    with view.source.editing(needs_others=False) as whole:
        operator(view.within(whole), *args[1:], **kwargs)
    return view
