"""Lets constructors under `zero.Init` see real weights, and keeps out of the way of `from_pretrained`."""

import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from deepspeed.runtime.zero import partition_parameters
from deepspeed.runtime.zero.partition_parameters import Init
from torch import nn

from zero3_ckpt._access import init_window, unclaimed
from zero3_ckpt._access.mode import GatherOnTouch
from zero3_ckpt._access.window import Window
from zero3_ckpt._core.param import STORED_VERSION
from zero3_ckpt._patching.patches import patch

_open: dict[Any, ExitStack] = {}  # The outermost `zero.Init`, with what ends its mode.


def install(undo: ExitStack) -> None:
    patch(undo, Init, "Init.__enter__", _enter)
    patch(undo, Init, "Init.__exit__", _exit)
    patch(undo, Init, "Init.unpatch_init_and_builtins", _unpatch)
    patch(undo, Init, "Init._post_init_method", _module_built)
    patch(undo, Init, "Init._partition", _partition)
    patch(undo, partition_parameters, "partition_parameters.zero_wrapper_for_fp_tensor_constructor", _unless_on_meta)


def _is_plain(init: Any) -> bool:
    """MiCS has a subclass, and quantized initialisation has layers of its own."""
    return type(init) is Init and init.enabled and not init.quantized_initialization


def _enter(enter: Callable[[], Any], init: Any) -> Any:
    def shard_copy(set_state: Callable[[Any], None], module: nn.Module, state: Any) -> None:
        set_state(state)
        init._post_init_method(module)

    with torch.device("meta"):
        torch.empty(0)  # torch lists its constructors on the first such use, and must not find DeepSpeed's there.
    result = enter()
    if _is_plain(init) and not _open:
        undo = _open[init] = ExitStack()
        # A block that the loader opens holds none of the script's code, and is spared the ranks' extra all-reduces.
        window = Window() if _is_in_from_pretrained() else init_window.InitWindow(undo)
        GatherOnTouch(undo, window, is_implicit=True)
        # A deep copy runs no constructor, so DeepSpeed would leave it whole.
        patch(undo, nn.Module, "Module.__setstate__", shard_copy)
        undo.push(lambda kind, *_: window.close(has_raised=kind is not None))
    return result


def _exit(leave: Callable[..., Any], init: Any, *error: Any) -> Any:
    try:
        if init in _open:
            _open.pop(init).__exit__(*error)
    finally:
        result = leave(*error)
    return result


def _unpatch(unpatch: Callable[[], None], _: Any) -> None:
    """`deepspeed.initialize` does this if it is called inside the block. Training then runs without the mode."""
    while _open:
        _open.popitem()[1].close()
    unpatch()


def _is_building_on_meta() -> bool:
    """Whether `from_pretrained` is building a model on the meta device, as it does if it does not know of ZeRO-3.

    DeepSpeed would make real tensors all the same, which other code relies on. But this loader would then take the
    buffers for initialised, after it has replaced them with empty memory. Its model is sharded by `initialize`.
    """
    # DeepSpeed does not wrap this constructor.
    return torch.empty_strided((), ()).is_meta and _is_in_from_pretrained()


def _is_in_from_pretrained() -> bool:
    return any(frame.f_code.co_name == "from_pretrained" for frame, _ in traceback.walk_stack(sys._getframe()))


def _unless_on_meta(make_wrapper: Callable[..., Any], constructor: Any, *args: Any, **kwargs: Any) -> Any:
    deepspeeds = make_wrapper(constructor, *args, **kwargs)

    @functools.wraps(deepspeeds)
    def construct(*args: Any, **kwargs: Any) -> Any:
        return (constructor if _is_building_on_meta() else deepspeeds)(*args, **kwargs)

    return construct


def _module_built(shard: Callable[[nn.Module], None], init: Any, module: nn.Module) -> None:
    if _is_building_on_meta():
        return
    shard(module)
    if _is_plain(init):
        unclaimed.mark(module)


def _partition(partition: Callable[..., None], _: Any, parameters: list[Any], *args: Any, **kwargs: Any) -> None:
    """Notes each version that reaches the shards, so that a write before `deepspeed.initialize` can be told as lost."""
    stored = [p for p in parameters if p.ds_tensor is None or kwargs.get("has_been_updated")]
    partition(parameters, *args, **kwargs)
    for parameter in stored:
        parameter.__dict__[STORED_VERSION] = parameter._version
        init_window.PARAMETERS[parameter.ds_id] = parameter
