"""Tells the training path when `whole_weights()` or `zero.Init` gathers in its place."""

from typing import Any


class OnTouch:
    """The innermost open `whole_weights()` or `zero.Init`. See [Note: gathering on touch]."""

    mode: Any = None

    @classmethod
    def is_on(cls) -> bool:
        return cls.mode is not None and cls.mode.is_gathering()
