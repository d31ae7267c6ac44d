"""The class that a sharded parameter has while no call holds it.

[Note: guarded parameters]
Under that class the parameter's own data is still DeepSpeed's empty tensor. But torch passes every use of it to
`__torch_function__`, which puts a lazy view in its place. DeepSpeed's own code expects empty parameters, and gets them.

A whole weight is *lent*, and then has its plain class on every thread: while a call holds it, inside
GatheredParameters, and if it is persistent, all through a forward or a backward. It is taken back before its data goes.
"""

import functools
import weakref
from typing import Any

import torch
from deepspeed.utils import safe_get_full_grad
from torch import Tensor, nn

from zero3_ckpt._access import casts, peers, views
from zero3_ckpt._access.views import LazyView
from zero3_ckpt._access.weight import ACCESS, WeightAccess, refusal_of_a_new_shape
from zero3_ckpt._compat import engines, subclasses, torch_internals
from zero3_ckpt._compat.subclasses import map_instances
from zero3_ckpt._model.parameters import gather_coalesced
from zero3_ckpt._model.scope import calling_frame, is_deepspeed, outside_deepspeed
from zero3_ckpt._patches import patch_item

# The empty tensor has the right answer for these, and for every property that is not listed below.
_METHODS_WITHOUT_VALUES = {
    "__dir__", "__hash__", "_is_view", "element_size", "get_device", "is_complex", "is_conj", "is_floating_point",
    "is_inference", "is_neg", "is_pinned", "is_shared", "is_signed", "record_stream", "register_hook",
    "register_post_accumulate_grad_hook", "requires_grad_", "retain_grad", "share_memory_", "detach_",
    "backward", "grad", "_has_compatible_shallow_copy_type",
}  # fmt: skip
_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag"}
_OF_THE_LAYOUT = {
    "__len__", "dim", "dim_order", "is_contiguous", "nbytes", "ndim", "ndimension", "nelement", "numel", "shape",
    "size", "storage_offset", "stride",
}  # fmt: skip
# A lazy view has methods of its own for these.
_OF_THE_MEMORY = {
    "__complex__", "__dlpack__", "__float__", "__index__", "data_ptr", "numpy", "storage", "tolist", "untyped_storage",
}  # fmt: skip
_NOT_DIFFERENTIABLE = {"data", "detach", "__format__", *_OF_THE_MEMORY}


# The weights that have given out an address since their last step.
addressed: weakref.WeakSet[WeightAccess] = weakref.WeakSet()


def guard(parameter: Any, is_unpatched: bool = False) -> WeightAccess:
    attributes = vars(parameter)
    if ACCESS not in attributes:
        attributes[ACCESS] = WeightAccess(parameter)
    if not is_unpatched:
        attributes.pop("item", None)  # DeepSpeed's own starts a collective, which one rank cannot make alone.
        patch_item(None, parameter, "parameter.all_gather_coalesced", gather_coalesced)
    weight: WeightAccess = attributes[ACCESS]
    weight.is_unpatched = is_unpatched
    # This also serves while it is lent. Its own class would try to pickle DeepSpeed's attributes.
    attributes["__reduce_ex__"] = functools.partial(_reduce, parameter)
    plain: type = weight.sharded.plain_class
    weight.sharded.set_idle_class(_guarded_class(plain))
    return weight


def unguard(parameter: Any) -> None:
    weight: WeightAccess = vars(parameter)[ACCESS]
    vars(parameter).pop("__reduce_ex__", None)
    if parameter.all_gather_coalesced is gather_coalesced:  # A stock engine prefetches through it.
        parameter.all_gather_coalesced = weight.sharded.stock_all_gather_coalesced
    weight.is_unpatched = True  # Its lazy views may live on.
    weight.sharded.set_idle_class(weight.sharded.plain_class)


def is_guarded(parameter: Any) -> bool:
    """Whether the patch guards it for good. This is true during its own call too."""
    weight = vars(parameter).get(ACCESS)
    return weight is not None and not weight.is_unpatched


def stands_for_a_weight(tensor: Any) -> bool:
    """Whether the tensor has values that are not in its own memory."""
    return isinstance(tensor, LazyView) or (isinstance(tensor, Guarded) and _intercepts(tensor))


@functools.cache
def _guarded_class(plain: type) -> type:
    """Libraries tell kinds of parameters apart by the class's name, so that stays."""
    guarded = type(plain.__name__, (Guarded, plain), {"plain_class": plain, "__module__": plain.__module__})
    torch_internals.never_compile_instances(guarded)  # It would trace an autograd.Function on the empty tensor.
    return guarded


def _intercepts(parameter: Any) -> bool:
    weight = vars(parameter)[ACCESS]
    if is_deepspeed() or (weight.is_unpatched and torch_internals.in_backward()):
        return False
    return not weight.is_lent()


class Guarded(nn.Parameter):
    """Comes before a parameter's own class, which may be a library's. See [Note: guarded parameters]."""

    plain_class: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(parameter)(values)` makes a parameter that is not sharded."""
        return cls.plain_class(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            is_assignment = name != "__get__"
            name = (
                "data" if function.__self__ is vars(Tensor).get("data") else getattr(function.__self__, "__name__", "")
            )
            if name == "data" and is_assignment and _intercepts(args[0]):
                return _assign(*args)
            if name in ("grad", "_grad") and not is_deepspeed():
                return _set_gradient(*args) if is_assignment else _get_gradient(*args)
            needs_values = name in _PROPERTIES_WITH_VALUES and not is_assignment
        else:
            needs_values = name not in _METHODS_WITHOUT_VALUES
        if name in _OF_THE_LAYOUT and args and _intercepts(args[0]):
            return function(vars(args[0])[ACCESS].layout(), *args[1:], **kwargs)
        if needs_values and name not in _OF_THE_LAYOUT:
            return _call_with_views(function, name, args, kwargs)
        with subclasses.without_subclass_functions():
            return function(*args, **kwargs)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """torch does not pass this method to `__torch_function__`. Its parametrizations assign with it."""
        if len(args) == 1 and isinstance(args[0], Tensor) and not kwargs and _intercepts(self):
            _assign(self, args[0])
            return self
        return super().set_(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_plain_copy(self, self.detach().clone()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            memo[id(self)] = _plain_copy(self, self.detach().clone()).__deepcopy__({})
        return memo[id(self)]


@outside_deepspeed()  # A checkpoint may have the parameter in its `client_state`.
def _reduce(parameter: Any, protocol: Any) -> Any:
    data = parameter.detach()
    values = data.within(data.source.copy_on_host()) if isinstance(data, LazyView) else data
    return _plain_copy(parameter, values).__reduce_ex__(protocol)


def _plain_copy(parameter: Any, values: Tensor) -> Any:
    """It has the user's attributes, and neither DeepSpeed's nor the patch's."""
    copy = subclasses.as_parameter(vars(parameter)[ACCESS].sharded.plain_class, values, parameter.requires_grad)
    vars(copy).update({name: value for name, value in vars(parameter).items() if not engines.is_added_by_zero(name)})
    return copy


def _call_with_views(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    replaced: dict[int, tuple[LazyView, Tensor]] = {}  # By the parameter's id.

    def view_for(parameter: Tensor) -> Tensor:
        if not _intercepts(parameter):
            return parameter
        if id(parameter) not in replaced:
            replaced[id(parameter)] = (_view_of(parameter, name not in _NOT_DIFFERENTIABLE), parameter)
        return replaced[id(parameter)][0]

    args, kwargs = map_instances(Guarded, view_for, (args, kwargs))
    if not replaced:
        with subclasses.without_subclass_functions():
            return function(*args, **kwargs)
    if name in _OF_THE_MEMORY:
        args[0].source.weight.addressed_view = args[0]
        addressed.add(args[0].source.weight)
        return getattr(args[0], name)(*args[1:], **kwargs)
    with subclasses.without_subclass_functions():
        result = function(*args, **kwargs)
    # An operator that returns its own argument has to return the parameter.
    return next((parameter for view, parameter in replaced.values() if view is result), result)


def _view_of(parameter: Any, is_differentiable: bool) -> LazyView:
    weight: WeightAccess = vars(parameter)[ACCESS]
    with subclasses.without_subclass_functions():
        if not (is_differentiable and torch.is_grad_enabled() and parameter.requires_grad):
            return views.view_of(weight)
        if not peers.runs_the_model(weight.channel()):
            return _LinkedLater.apply(parameter.new_empty(0).requires_grad_(), weight)
        start = torch_internals.next_sequence_number()
        with weight.sharded.with_its_shape():
            view = _Read.apply(parameter, weight)
    for state in weight.states()[:1]:
        state.record_operation(start, [weight.sharded], [view])
    return view


class _Read(torch.autograd.Function):
    """Links a lazy view to its parameter. Backward takes this node for a call, and reduces its gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(parameter: Tensor, weight: WeightAccess) -> LazyView:
        return views.view_of(weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.weight = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        ctx.weight.expect_gradient()
        return gradient, None


class _LinkedLater(_Read):
    """Linking changes the parameter's data for a moment, which would disturb a pass that another thread is running."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        with torch.enable_grad():
            _view_of(ctx.weight.parameter, is_differentiable=True).backward(gradient)
        return None, None


def _get_gradient(parameter: Any) -> Tensor | None:
    weight: WeightAccess = vars(parameter)[ACCESS]
    if not _is_asked_by_a_safe_function():
        for gradients in weight.gradients:
            if (gradient := gradients.get(weight.sharded)) is not None:
                return gradient
    with subclasses.without_subclass_functions():
        return parameter.grad


def _is_asked_by_a_safe_function() -> bool:
    """`safe_get_full_grad` and its like would use `.grad`, and their callers expect a scaled float32 copy.

    Scripts import them by name, so they cannot be wrapped.
    """
    return calling_frame().f_globals is safe_get_full_grad.__globals__


def _set_gradient(parameter: Any, gradient: Tensor | None = None) -> None:
    weight: WeightAccess = vars(parameter)[ACCESS]
    if not any(gradients.assign(weight.sharded, gradient) for gradients in weight.gradients):
        with subclasses.without_subclass_functions():
            parameter.grad = gradient


def _has_its_elements_in_order(values: Tensor, weight: WeightAccess) -> bool:
    """They may be flattened, or differ in dimensions of size 1, as a scalar does after a broadcast."""
    sizes = [size for size in values.shape if size != 1]
    return sizes in ([size for size in weight.parameter.ds_shape if size != 1], [weight.sharded.size])


def _assign(parameter: Any, values: Tensor) -> None:
    weight: WeightAccess = vars(parameter)[ACCESS]
    if values.shape != parameter.ds_shape:
        if not values.numel():
            return
        if not _has_its_elements_in_order(values, weight):
            raise refusal_of_a_new_shape(weight, values.shape)
        values = values.reshape(parameter.ds_shape)
    views.assign(weight, values)
    if values.dtype != weight.dtype():
        with casts.following([weight]):
            weight.sharded.casts.cast(values.dtype)
        if values.dtype == parameter.ds_tensor.dtype:
            views.assign(weight, values)  # The old dtype may have rounded them.
