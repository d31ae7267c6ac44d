"""Guards each parameter as `zero.Init` shards it, and mends what that block does to the rest of a constructor."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import Init, get_all_subclasses
from torch import Tensor, nn

from zero3_ckpt._access import casts, guard, positions, process, tensors, unclaimed
from zero3_ckpt._access.peers import changing_shards
from zero3_ckpt._access.weight import channels_of
from zero3_ckpt._compat import module_tree
from zero3_ckpt._core.param import is_sharded
from zero3_ckpt._core.streams import Streams
from zero3_ckpt._model.scope import Code, is_deepspeed, scope
from zero3_ckpt._patches import patch, patch_item


class _Block:
    """The outermost open `zero.Init`."""

    undo = ExitStack()
    loaders = 0  # The calls of `from_pretrained` that are running inside it.


def install(undo: ExitStack) -> None:
    tensors.CONSTRUCTORS.share(undo)
    patch(undo, Init, "Init.patch_init_and_builtins", _block_begins)
    patch(undo, Init, "Init.unpatch_init_and_builtins", _block_ends)
    patch(undo, Init, "Init._post_init_method", _module_built)
    patch(undo, Init, "Init.__init__", _shard_existing_module)
    patch(undo, partition_parameters, "partition_parameters.zero_wrapper_for_fp_tensor_constructor", _constructor)


def _is_plain(init: Any) -> bool:
    """MiCS has a subclass, and quantized initialisation has layers of its own."""
    return type(init) is Init and init.enabled and not init.quantized_initialization


def _block_begins(begin: Callable[[], None], init: Any) -> None:
    def shard_copy(set_state: Callable[[Any], None], module: nn.Module, state: Any) -> None:
        set_state(state)
        init._post_init_method(module)

    with torch.device("meta"):
        torch.empty(0)  # torch lists its constructors on the first such use, and must not find DeepSpeed's there.
    if _is_plain(init):
        process.keep_patches()
    begin()
    if _is_plain(init):
        # A deep copy runs no constructor, so DeepSpeed would leave it whole.
        patch(_Block.undo, nn.Module, "Module.__setstate__", shard_copy)
        _watch_loaders(_Block.undo)


def _block_ends(end: Callable[[], None], _: Any) -> None:
    """`deepspeed.initialize` also does this if it is called inside the block."""
    _Block.undo.close()
    positions.forget_all()
    end()


def _module_built(shard: Callable[[nn.Module], None], init: Any, module: nn.Module) -> None:
    if _is_loading_on_meta():
        return
    with casts.through_sharding(module):
        with scope(Code.DEEPSPEED):
            shard(module)
        if _is_plain(init):
            _guard_new([*module_tree.own_parameters(module), *module_tree.listed_by(module)])
            unclaimed.mark(module)


def _shard_existing_module(construct: Callable[..., None], init: Any, *args: Any, **kwargs: Any) -> None:
    """An engine that does this guards its parameters later, if it is patched."""
    construct(*args, **kwargs)
    module = kwargs.get("module", args[0] if args else None)
    if module is not None and _is_plain(init) and not is_deepspeed():
        process.keep_patches()
        _guard_new(module_tree.as_deepspeed_sees(module))


def _guard_new(parameters: Iterable[Tensor]) -> None:
    if weights := [guard.guard(parameter) for parameter in parameters if is_sharded(parameter)]:
        with changing_shards(channels_of(weights)):
            Streams().synchronize()  # Another rank's read is served from another stream.


def _constructor(make_wrapper: Callable[..., Any], constructor: Any, *args: Any, **kwargs: Any) -> Any:
    stock = make_wrapper(constructor, *args, **kwargs)

    @functools.wraps(stock)
    def construct(*args: Any, **kwargs: Any) -> Tensor:
        if _is_loading_on_meta():
            return constructor(*args, **kwargs)
        tensor = stock(*args, **kwargs)
        if constructor.__name__ == "arange" and tensor.is_floating_point():
            return positions.rounded(tensor, constructor(*args, **{**kwargs, "device": tensor.device}))
        return tensor

    return construct


def _is_loading_on_meta() -> bool:
    """Whether `from_pretrained` is building a model on the meta device, as it does if it does not know of ZeRO-3.

    DeepSpeed would make real tensors all the same, which other code relies on. But this loader would then take the
    buffers for initialised, after it has replaced them with empty memory. Its model is sharded by `initialize`.
    """
    # DeepSpeed does not wrap this constructor.
    return _Block.loaders > 0 and torch.empty_strided((), ()).is_meta


def _watch_loaders(undo: ExitStack) -> None:
    """Wraps each class's `from_pretrained`. Libraries import their classes lazily, so some are yet to be defined."""
    stock_hook = nn.Module.__init_subclass__.__func__  # type: ignore[attr-defined]

    def watch(cls: type) -> None:
        if isinstance(method := vars(cls).get("from_pretrained"), classmethod):
            patch_item(undo, cls, "model_class.from_pretrained", classmethod(_counted(method.__func__)))

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        stock_hook(cls, **kwargs)
        watch(cls)

    for cls in get_all_subclasses(nn.Module):
        watch(cls)
    patch_item(undo, nn.Module, "Module.__init_subclass__", classmethod(init_subclass))


def _counted(from_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(from_pretrained)
    def load(*args: Any, **kwargs: Any) -> Any:
        _Block.loaders += 1
        try:
            return from_pretrained(*args, **kwargs)
        finally:
            _Block.loaders -= 1

    return load
