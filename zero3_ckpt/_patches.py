"""The one way in which the package replaces an attribute of torch's or DeepSpeed's objects.

Each call names what it replaces with a literal label, "owner.attribute". A test compares those labels with the list in
`docs/patches.md`.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

WRAPPER = "_zero3_ckpt_wrapper"  # This attribute marks a function as one of the package's wrappers.
_ABSENT = object()


def patch_item(undo: ExitStack | None, target: Any, label: str, replacement: Any) -> None:
    """Sets the labelled attribute of an object, class or module until `undo` is closed, or for good without one."""
    name = label.rpartition(".")[2]
    # An instance may be a module, whose own `__setattr__` treats some names and values specially.
    is_class = isinstance(target, type)
    set_attribute = setattr if is_class else object.__setattr__
    delete_attribute = delattr if is_class else object.__delattr__
    previous = vars(target).get(name, _ABSENT)

    def restore() -> None:
        if vars(target).get(name) is not replacement:
            return  # Another library has wrapped the replacement in turn, so it has to stay.
        if previous is _ABSENT:
            delete_attribute(target, name)
        else:
            set_attribute(target, name, previous)

    set_attribute(target, name, replacement)
    if undo is not None:
        undo.callback(restore)


def patch(undo: ExitStack, target: Any, label: str, wrapper: Callable[..., Any], compiles_inside: bool = False) -> None:
    """Routes calls of the labelled method to `wrapper(original, *args, **kwargs)` until `undo` is closed.

    If `target` is a class, `original` is bound to the instance, and the instance is also the first of `args`.
    Otherwise no other object is touched, and torch.compile leaves the call alone unless `compiles_inside`.
    """
    name = label.rpartition(".")[2]
    is_active = True

    def deactivate() -> None:
        nonlocal is_active
        is_active = False

    replacement: Callable[..., Any]
    if isinstance(target, type):
        unbound = inspect.getattr_static(target, name)

        @functools.wraps(unbound)
        def method(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = unbound.__get__(instance, type(instance))
            return wrapper(bound, instance, *args, **kwargs) if is_active else bound(*args, **kwargs)

        replacement = method
    else:
        original = vars(target).get(name) or _method_of_class(target, name)

        def function(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

        replacement = function if compiles_inside else torch.compiler.disable(function)
        functools.update_wrapper(replacement, getattr(target, name), updated=())
        vars(replacement)[WRAPPER] = True
    patch_item(undo, target, label, replacement)
    undo.callback(deactivate)


def _method_of_class(instance: Any, name: str) -> Callable[..., Any]:
    """The method is looked up on each call, so that a later patch of the class is not lost."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(type(instance), name)(instance, *args, **kwargs)

    return call


class Shared:
    """A change that several users need. It is made for the first of them, and undone when the last has left."""

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply = apply
        self._undo = ExitStack()
        self._users = 0

    def share(self, undo: ExitStack) -> None:
        """Keeps the change in place until `undo` is closed."""
        undo.callback(self._leave)
        self._users += 1
        if self._users == 1:
            self._apply(self._undo)

    def is_applied(self) -> bool:
        return self._users > 0

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()
