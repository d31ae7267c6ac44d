"""The patches of torch and DeepSpeed that guarded parameters need. They do nothing to any other tensor."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed import DeepSpeedEngine, InferenceEngine
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, Init
from torch import Tensor, nn

from zero3_ckpt._access import casts, copies, guard, positions
from zero3_ckpt._access.guard import as_on_stock
from zero3_ckpt._access.views import LazyView
from zero3_ckpt._access.weight import ACCESS, WeightAccess, changing_shards, modifier_block
from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.torch_internals import get_data, set_data
from zero3_ckpt._core.param import RECORD
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._core.watched_shards import WatchedShard
from zero3_ckpt._errors import Zero3CkptWarning
from zero3_ckpt._patching import linear
from zero3_ckpt._patching.patches import Shared, patch, patch_item


def _apply(undo: ExitStack) -> None:
    linear.TORCH_LINEAR.share(undo)
    patch(undo, nn.Module, "Module.__getstate__", copies.without_engine)
    patch(undo, nn.Module, "Module._load_from_state_dict", _load_without_placeholders)
    # torch would take over these tensors' memory without any operator, and they have none.
    patch_item(undo, Tensor, "Tensor.data", property(get_data, _set_data))
    patch_item(undo, nn.Parameter, "Parameter.data", property(_get_data, _set_data))
    patch_item(undo, nn.Parameter, "Parameter.__new__", staticmethod(_with_real_values(nn.Parameter.__new__)))
    patch(undo, nn.Module, "Module._apply", _convert)
    # As on stock, Adagrad's constructor allocates nothing.
    patch(undo, torch.optim.Adagrad, "Adagrad.__init__", run_as_on_stock)
    patch(undo, Init, "Init._all_gather", _all_gather)
    patch(undo, Init, "Init._partition", _partition)
    patch(undo, GatheredParameters, "GatheredParameters.__enter__", _user_gather_begins)
    patch(undo, GatheredParameters, "GatheredParameters.__exit__", _user_gather_ends)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine.__init__", _take_model)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine._configure_distributed_model", _configure_model)
    patch(undo, InferenceEngine, "InferenceEngine.__init__", _take_model)


PATCHES = Shared(_apply)


@functools.cache
def keep_patches() -> None:
    """A guarded parameter may outlive its engine and `uninstall()`, so the patches stay from the first one on."""
    PATCHES.share(ExitStack())


def run_as_on_stock(method: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    with as_on_stock():
        return method(*args, **kwargs)


def weights_of(parameters: Iterable[Tensor]) -> list[WeightAccess]:
    return [vars(parameter)[ACCESS] for parameter in parameters if ACCESS in vars(parameter)]


def _convert(apply: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`to`, `half` and their like come here. As on stock, moving a model leaves its shards where they are."""
    if guard.is_as_on_stock() or torch.compiler.is_compiling():
        return run_as_on_stock(apply, module, *args, **kwargs)
    with casts.following(weights_of(module_tree.parameters(module))), as_on_stock():
        return apply(*args, **kwargs)


def _configure_model(configure: Callable[..., None], engine: Any, model: nn.Module) -> None:
    casts.prepare_for_engine(engine, model)
    configure(model)


def _load_without_placeholders(
    load: Callable[..., None],
    module: nn.Module,
    state_dict: dict[str, Any],
    prefix: str,
    local_metadata: Any,
    strict: bool,
    missing_keys: list[str],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Stock saves an empty tensor for each released weight, and loads that without effect, as for a file's buffers."""
    placeholders = {
        prefix + name
        for name, parameter in module._parameters.items()
        if isinstance(parameter, guard.Guarded) and _is_placeholder(state_dict.get(prefix + name), parameter)
    }
    if placeholders:
        warnings.warn(
            "This state dict has empty tensors in place of sharded weights, so those keep their values. If it comes "
            "from engine.save_checkpoint, load the weights with engine.load_checkpoint.",
            Zero3CkptWarning,
            stacklevel=1,
        )
        state_dict = {key: value for key, value in state_dict.items() if key not in placeholders}
    load(state_dict, prefix, local_metadata, strict, missing_keys, *args, **kwargs)
    if placeholders:
        missing_keys[:] = [key for key in missing_keys if key not in placeholders]


def _is_placeholder(saved: Any, parameter: Tensor) -> bool:
    return isinstance(saved, Tensor) and saved.shape == (0,) and parameter.shape != (0,)


def _real(tensor: Any) -> Any:
    if guard.stands_for_a_weight(tensor):
        return tensor.detach().clone()
    if isinstance(tensor, (guard.Guarded, WatchedShard)):
        return tensor.detach()
    return positions.forget(tensor)


def _get_data(parameter: nn.Parameter) -> Tensor:
    weight = vars(parameter).get(RECORD)
    if weight is not None and weight.unwatched_in is not None:
        weight.before_data_is_taken()
    return get_data(parameter)


def _set_data(tensor: Tensor, values: Tensor) -> None:
    if type(values) is not Tensor and not (isinstance(tensor, guard.Guarded) and guard.stands_for_a_weight(tensor)):
        values = _real(values)
    if type(tensor) is LazyView:
        tensor.rebind(values)
    set_data(tensor, values)


def _with_real_values(new: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(new)
    def construct(cls: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        return new(cls, _real(data), requires_grad)

    return construct


def _take_model(construct: Callable[..., None], _: Any, *args: Any, **kwargs: Any) -> None:
    """An engine gets parameters as it would on stock. They are guarded again if it is patched."""
    model = next((value for value in (*args, *kwargs.values()) if isinstance(value, nn.Module)), None)
    for weight in weights_of(module_tree.as_deepspeed_sees(model) if model is not None else ()):
        guard.unguard(weight.parameter)
    with as_on_stock():
        construct(*args, **kwargs)


def _all_gather(
    gather: Callable[..., Any], _: Any, parameters: list[Any], async_op: bool = False, **kwargs: Any
) -> Any:
    """Older releases give a whole list the dtype of its first shard, which a cast may have made wrong for others."""
    with as_on_stock():
        if async_op:
            return gather(parameters, async_op, **kwargs)
        by_dtype = defaultdict(list)
        for parameter in parameters:
            by_dtype[parameter.dtype if parameter.nvme_swapper else parameter.ds_tensor.dtype].append(parameter)
        for alike in by_dtype.values():
            gather(alike, async_op, **kwargs)
    return None


def _partition(partition: Callable[..., None], _: Any, parameters: list[Any], *args: Any, **kwargs: Any) -> None:
    """`Module.apply` under `zero.Init` stores through this alone. An engine's own stores are counted elsewhere."""
    is_counted = kwargs.get("has_been_updated")
    stored = [weight for weight in weights_of(parameters) if not weight.states()] if is_counted else []
    casts.follow_gathered(stored)
    with changing_shards(stored), as_on_stock():
        partition(parameters, *args, **kwargs)
        if stored:
            Streams().synchronize()


def _user_gather_begins(enter: Callable[[], None], context: Any) -> None:
    enter()
    if context.enabled:
        for weight in weights_of(context.params):
            weight.user_gather_begins()
        if context.src_rank is not None:
            modifier_block.depth += 1


def _user_gather_ends(leave: Callable[..., Any], context: Any, *error: Any) -> Any:
    if not context.enabled:
        return leave(*error)
    weights = weights_of(context.params)
    for weight in weights:
        weight.user_gather_ends()
    has_modifier = context.src_rank is not None
    if has_modifier:
        modifier_block.depth = max(0, modifier_block.depth - 1)
        modifier_block.is_alone = False
        casts.follow_gathered(weights)
    with changing_shards(weights if has_modifier else ()), as_on_stock():
        return leave(*error)
