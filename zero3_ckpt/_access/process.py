"""The patches of torch's modules and of DeepSpeed that guarded parameters need. They leave other models alone."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.zero.partition_parameters import GatheredParameters, Init
from torch import Tensor, nn

from zero3_ckpt._access import casts, copies, guard, tensors
from zero3_ckpt._access.peers import changing_shards
from zero3_ckpt._access.weight import WeightAccess, channels_of, modifier_block, refusal_of_a_new_shape, weights_of
from zero3_ckpt._compat import module_tree
from zero3_ckpt._core.param import AVAILABLE, NOT_AVAILABLE, ShardedParam
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._errors import RankMismatchError, Zero3CkptWarning
from zero3_ckpt._model import linear
from zero3_ckpt._model.parameters import through_first
from zero3_ckpt._model.scope import Code, is_deepspeed, scope
from zero3_ckpt._model.signals import follow_signal_handlers
from zero3_ckpt._patches import Shared, patch


def _apply(undo: ExitStack) -> None:
    linear.TORCH_LINEAR.share(undo)
    tensors.patch_data(undo)
    patch(undo, nn.Module, "Module.__getstate__", copies.without_engine)
    patch(undo, nn.Module, "Module._load_from_state_dict", _load_without_placeholders)
    patch(undo, nn.Module, "Module._apply", _convert)
    # As on stock, Adagrad's constructor allocates nothing.
    patch(undo, torch.optim.Adagrad, "Adagrad.__init__", _run_as_deepspeed)
    patch(undo, Init, "Init._all_gather", _all_gather)
    patch(undo, Init, "Init._partition", _partition)
    patch(undo, GatheredParameters, "GatheredParameters.__enter__", _user_gather_begins)
    patch(undo, GatheredParameters, "GatheredParameters.__exit__", _user_gather_ends)
    patch(undo, DeepSpeedEngine, "DeepSpeedEngine._configure_distributed_model", _configure_model)


PATCHES = Shared(_apply)


@functools.cache
def keep_patches() -> None:
    """A guarded parameter may outlive its engine and `uninstall()`, so the patches stay from the first one on."""
    for_good = ExitStack()
    PATCHES.share(for_good)
    tensors.CONSTRUCTORS.share(for_good)
    follow_signal_handlers(for_good)


def _run_as_deepspeed(method: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    with scope(Code.DEEPSPEED):
        return method(*args, **kwargs)


def _convert(apply: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`to`, `half` and their like come here. As on stock, moving a model leaves its shards where they are."""
    if is_deepspeed() or torch.compiler.is_compiling():
        return _run_as_deepspeed(apply, module, *args, **kwargs)
    weights = weights_of(module_tree.parameters(module))
    with casts.following(weights), scope(Code.DEEPSPEED), _keeping_their_device(weights):
        return apply(*args, **kwargs)


@contextmanager
def _keeping_their_device(weights: list[WeightAccess]) -> Iterator[None]:
    """A forward may park a part of its model on the host, while the patch has that gathered for a later call."""
    before = {weight.sharded: weight.own_data() for weight in weights if _is_gathered_for_calls(weight)}
    yield
    for weight, data in before.items():
        if weight.parameter.device != data.device:
            weight.to_gathered(data.to(weight.parameter.dtype))


def _is_gathered_for_calls(weight: WeightAccess) -> bool:
    parameter = weight.parameter
    is_ours = bool(weight.states()) and not (parameter.ds_persist or weight.sharded.gathered_by_user)
    return is_ours and parameter.ds_status is AVAILABLE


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
    weights = weights_of(module_tree.own_parameters(module))
    for weight in weights:
        weight.refusal = None
    load(state_dict, prefix, local_metadata, strict, missing_keys, *args, **kwargs)
    for weight in weights:
        if weight.refusal is not None:
            raise RankMismatchError(weight.refusal)
    if placeholders:
        missing_keys[:] = [key for key in missing_keys if key not in placeholders]


def _is_placeholder(saved: Any, parameter: Tensor) -> bool:
    return isinstance(saved, Tensor) and saved.shape == (0,) and parameter.shape != (0,)


def _all_gather(
    gather: Callable[..., Any], _: Any, parameters: list[Any], async_op: bool = False, **kwargs: Any
) -> Any:
    """Older releases give a whole list the dtype of its first shard, which a cast may have made wrong for others."""
    for channel in channels_of(weights_of(p for p in parameters if p.ds_status is NOT_AVAILABLE)):
        channel.progress.note_event()
    with scope(Code.DEEPSPEED):
        if async_op:
            return gather(parameters, async_op, **kwargs)
        by_dtype = defaultdict(list)
        for parameter in parameters:
            by_dtype[parameter.dtype if parameter.nvme_swapper else parameter.ds_tensor.dtype].append(parameter)
        for alike in by_dtype.values():
            gather(alike, async_op, **kwargs)
    for weight in weights_of(parameters):
        weight.sharded.gathered_in_deepspeed()
    return None


def _partition(partition: Callable[..., None], _: Any, parameters: list[Any], *args: Any, **kwargs: Any) -> None:
    """`Module.apply` under `zero.Init` stores through this alone. An engine's own stores are counted elsewhere."""
    weights = weights_of(parameters)
    stored = [weight for weight in weights if not weight.states()] if kwargs.get("has_been_updated") else []
    casts.follow_gathered(stored)
    with changing_shards(channels_of(stored)), scope(Code.DEEPSPEED):
        for weight in weights:
            weight.sharded.take_back()
            if weight.parameter.ds_persist:
                weight.sharded.keep_viewed_memory()
        partition(parameters, *args, **kwargs)
        if stored:
            Streams().synchronize()


def _user_gather_begins(enter: Callable[[], None], context: Any) -> None:
    if not context.enabled:
        return enter()
    with through_first(context.params):
        enter()
    ShardedParam.lend(weight.sharded for weight in weights_of(context.params))
    if context.src_rank is not None:
        modifier_block.depth += 1


def _user_gather_ends(leave: Callable[..., Any], context: Any, *error: Any) -> Any:
    if not context.enabled:
        return leave(*error)
    channels = []
    refusal = None
    if context.src_rank is not None:
        modifier_block.depth = max(0, modifier_block.depth - 1)
        modifier_block.is_alone = False
        weights = weights_of(context.params)
        if resized := [weight for weight in weights if weight.own_data().numel() not in (0, weight.sharded.size)]:
            refusal = refusal_of_a_new_shape(resized[0], resized[0].own_data().shape)
            context.src_rank = None  # DeepSpeed then stores nothing. It would cut the weight to its old size.
        else:
            casts.follow_gathered(weights)
            channels = channels_of(weights)
    for channel in channels:
        channel.progress.note_event()
    with changing_shards(channels), scope(Code.DEEPSPEED), through_first(context.params):
        leave(*error)
    if refusal is not None:
        raise refusal
    return None
