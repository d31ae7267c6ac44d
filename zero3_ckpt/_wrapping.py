"""Wraps a method of one object, so that no other engine is touched, or an attribute of a class."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch


def wrap(undo: ExitStack, target: Any, name: str, wrapper: Callable[..., Any], compiles_inside: bool = False) -> None:
    """Routes `target.name(...)` to `wrapper(original, ...)` until `undo` is closed.

    torch.compile leaves the wrapper alone. It leaves the original alone too, unless `compiles_inside`.
    """
    own = vars(target).get(name)
    is_active = True

    def original(*args: Any, **kwargs: Any) -> Any:
        # It is looked up on each call, so that a later patch of the class is not lost.
        return own(*args, **kwargs) if own else getattr(type(target), name)(target, *args, **kwargs)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    def restore() -> None:
        nonlocal is_active
        is_active = False
        if vars(target).get(name) is not installed:
            return  # Someone has wrapped it in turn, so it has to stay.
        if own:
            vars(target)[name] = own
        else:
            del vars(target)[name]

    installed = wrapped if compiles_inside else torch.compiler.disable(wrapped)
    functools.update_wrapper(installed, getattr(target, name), updated=())
    vars(installed)["_zero3_ckpt_wrapper"] = True
    vars(target)[name] = installed
    undo.callback(restore)


def wrap_in_class(undo: ExitStack, owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Like `wrap`, for every instance. The wrapper gets the original bound to the instance, and then the instance."""
    own, original = vars(owner).get(name), inspect.getattr_static(owner, name)
    is_active = True

    @functools.wraps(original)
    def wrapped(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = original.__get__(instance, type(instance))
        return wrapper(bound, instance, *args, **kwargs) if is_active else bound(*args, **kwargs)

    def restore() -> None:
        nonlocal is_active
        is_active = False
        if vars(owner).get(name) is wrapped:
            delattr(owner, name) if own is None else setattr(owner, name, own)

    setattr(owner, name, wrapped)
    undo.callback(restore)


class Shared:
    """A change to the whole process, which lasts for as long as anyone has a share in it."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply, self._undo, self._shares = apply, ExitStack(), 0

    def share(self, undo: ExitStack) -> None:
        undo.callback(self._leave)
        self._shares += 1
        if self._shares == 1:
            self._apply(self._undo)

    def _leave(self) -> None:
        self._shares -= 1
        if not self._shares:
            self._undo.close()
