"""Lets constructors under `zero.Init` see real weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from deepspeed.runtime.zero.partition_parameters import Init
from torch import nn

from zero3_ckpt._access import unclaimed
from zero3_ckpt._access.mode import GatherOnTouch
from zero3_ckpt._weights import STORED_VERSION
from zero3_ckpt._wrapping import wrap_in_class

_open: dict[Any, ExitStack] = {}  # The outermost `zero.Init`, with what ends its mode.


def patch(undo: ExitStack) -> None:
    wrap_in_class(undo, Init, "__enter__", _enter)
    wrap_in_class(undo, Init, "__exit__", _exit)
    wrap_in_class(undo, Init, "unpatch_init_and_builtins", _unpatch)
    wrap_in_class(undo, Init, "_post_init_method", _module_built)
    wrap_in_class(undo, Init, "_partition", _partition)


def _is_plain(init: Any) -> bool:
    """MiCS has a subclass, and quantized initialisation has layers of its own."""
    return type(init) is Init and init.enabled and not init.quantized_initialization


def _enter(enter: Callable[[], Any], init: Any) -> Any:
    def shard_copy(set_state: Callable[[Any], None], module: nn.Module, state: Any) -> None:
        set_state(state)
        init._post_init_method(module)

    result = enter()
    if _is_plain(init) and not _open:
        undo = _open[init] = ExitStack()
        window = GatherOnTouch(undo, is_implicit=True).window
        # A deep copy runs no constructor, so DeepSpeed would leave it whole.
        wrap_in_class(undo, nn.Module, "__setstate__", shard_copy)
        undo.push(lambda kind, *_: window.flush(has_raised=kind is not None))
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


def _module_built(shard: Callable[[nn.Module], None], init: Any, module: nn.Module) -> None:
    shard(module)
    if _is_plain(init):
        unclaimed.mark(module)


def _partition(partition: Callable[..., None], _: Any, parameters: list[Any], *args: Any, **kwargs: Any) -> None:
    """Notes each version that reaches the shards, so that a write before `deepspeed.initialize` can be told as lost."""
    stored = [p for p in parameters if p.ds_tensor is None or kwargs.get("has_been_updated")]
    partition(parameters, *args, **kwargs)
    for parameter in stored:
        parameter.__dict__[STORED_VERSION] = parameter._version
