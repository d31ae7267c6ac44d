"""Makes a deep copy of a sharded module a plain one, without its engine's hooks and attributes."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from zero3_ckpt._compat import module_tree
from zero3_ckpt._compat.engines import MODULE_ATTRIBUTES
from zero3_ckpt._core.param import is_sharded

_ENGINES_ATTRIBUTES = {*MODULE_ATTRIBUTES, "_zero3_ckpt_end"}


def without_engine(get_state: Callable[[], dict[str, Any]], module: nn.Module) -> dict[str, Any]:
    if "_external_params" not in vars(module) and not any(map(is_sharded, module_tree.parameters(module))):
        return get_state()
    state = {
        name: value
        for name, value in get_state().items()
        if name not in _ENGINES_ATTRIBUTES and "_zero3_ckpt_wrapper" not in getattr(value, "__dict__", ())
    }
    state["_parameters"] = dict(state["_parameters"].items())
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        state[table] = OrderedDict({key: hook for key, hook in state[table].items() if not _is_an_engines(hook)})
    return state


def _is_an_engines(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(("deepspeed.", "zero3_ckpt."))
