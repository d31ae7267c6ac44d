"""Wraps each library once the user has imported it, provided that it looks as expected."""

import inspect
import operator
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import wrapt

from zero3_ckpt._errors import Zero3CkptWarning, abbreviate
from zero3_ckpt._frameworks import accelerate, diffusers, pretrained, trainer
from zero3_ckpt._patches import patch

_LIBRARIES = (accelerate, trainer, pretrained, diffusers)
# The wrappers stay for good, because an engine that outlives `uninstall()` still needs them.
_wrappers = ExitStack()
_seen: set[str] = set()
_complaints: list[str] = []


def watch() -> None:
    for library in _LIBRARIES:
        wrapt.register_post_import_hook(_look_for_libraries, library.MODULE)


def warn_of_unknown_releases() -> None:
    """Call this for each patched engine. accelerate sets the variable if the job goes through it."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        for complaint in _complaints:
            warnings.warn(complaint, Zero3CkptWarning, stacklevel=1)


def _look_for_libraries(_: Any = None) -> None:
    for library in _LIBRARIES:
        _wrap_if_imported(library)


def _new_accelerator(construct: Callable[..., None], _: Any, /, *args: Any, **kwargs: Any) -> None:
    """A hook has come too early if the import of that very library installed the patch."""
    _look_for_libraries()
    construct(*args, **kwargs)


def _wrap_if_imported(library: ModuleType) -> None:
    module = sys.modules.get(library.MODULE)
    if library.MODULE in _seen or not hasattr(module, library.CLASS):
        return
    _seen.add(library.MODULE)
    if library is accelerate:
        patch(_wrappers, getattr(module, library.CLASS), "Accelerator.__init__", _new_accelerator)
    changed = [name for name, parameters in library.EXPECTED.items() if not _takes(module, name, parameters)]
    if not changed:
        library.wrap(_wrappers, module)
        return
    package = library.MODULE.partition(".")[0]
    _complaints.append(
        f"zero3_ckpt leaves {package} {sys.modules[package].__version__} alone, because it does not look as expected "
        f"({abbreviate(changed)}). So {library.LOSS}. Install {package} {library.RELEASES}."
    )


def _takes(module: Any, name: str, parameters: list[str]) -> bool:
    """Another library's wrapper that passes any arguments on is fine."""
    try:
        found = inspect.signature(operator.attrgetter(name)(module)).parameters
    except (AttributeError, TypeError, ValueError):
        return False
    kinds = {parameter.kind for parameter in found.values()}
    return found.keys() >= set(parameters) or inspect.Parameter.VAR_POSITIONAL in kinds
