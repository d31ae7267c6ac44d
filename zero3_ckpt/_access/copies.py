"""Makes a deep copy of a sharded module a plain one, without its engine's hooks and attributes."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from zero3_ckpt._core.param import is_sharded

_ENGINES_ATTRIBUTES = {
    "_external_params", "_original_parameters", "applied_pre_backward_ref_cnt", "ds_external_parameters",
    "ds_grads_remaining", "ds_id", "ds_inflight_param_registry", "ds_recompute_parameters", "post_bwd_fn", "pre_bwd_fn",
    "_zero3_ckpt_end",
}  # fmt: skip


def without_engine(get_state: Callable[[], dict[str, Any]], module: nn.Module) -> dict[str, Any]:
    if "_external_params" not in vars(module) and not any(map(is_sharded, module.parameters())):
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
