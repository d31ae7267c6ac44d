"""Wraps methods of single objects, so that no other engine is touched."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def wrap(undo: ExitStack, target: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Routes `target.name(...)` to `wrapper(original, ...)` until `undo` is closed."""
    own = vars(target).get(name)
    active = True

    @functools.wraps(getattr(target, name))
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # Looked up on each call, so that a later patch of the class is not lost.
        original = own or getattr(type(target), name).__get__(target, type(target))
        return wrapper(original, *args, **kwargs) if active else original(*args, **kwargs)

    def restore() -> None:
        nonlocal active
        active = False
        if vars(target).get(name) is not wrapped:
            return  # someone has wrapped it in turn
        if own:
            vars(target)[name] = own
        else:
            del vars(target)[name]

    vars(target)[name] = wrapped
    undo.callback(restore)
