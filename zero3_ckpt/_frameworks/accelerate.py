"""Wraps accelerate's DeepSpeed branches. Each wrapper passes any engine but a patched one on to the original."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from zero3_ckpt._compat import module_tree
from zero3_ckpt._core.param import is_sharded
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._frameworks.script_step import ScriptStep, will_be_patched
from zero3_ckpt._patches import patch

MODULE = "accelerate.accelerator"
CLASS = "Accelerator"
RELEASES = "1.8 to 1.16"
# Each name in that module, with the parameters that it has to have.
EXPECTED = {
    "Accelerator._prepare_deepspeed": [],
    "Accelerator.clip_grad_norm_": ["parameters", "max_norm", "norm_type"],
    "Accelerator.clip_grad_value_": ["parameters", "clip_value"],
    "Accelerator.save_state": [],
    "Accelerator.get_state_dict": [],
    "Accelerator.wait_for_everyone": [],
    "DeepSpeedEngineWrapper.backward": ["loss", "sync_gradients"],
    "DeepSpeedOptimizerWrapper.step": [],
    "DeepSpeedOptimizerWrapper.zero_grad": [],
}
LOSS = (
    "accelerator.backward takes the step, as on stock DeepSpeed, so clip_grad_norm_, accumulating by hand, skipping a "
    "batch and changes to .grad have no effect"
)
_IS_A_DEFAULT = "_zero3_ckpt_clipping_is_a_default"  # It is on the plugin, whose config is filled in only once.


def wrap(undo: ExitStack, module: Any) -> None:
    patch(undo, module.Accelerator, "Accelerator._prepare_deepspeed", _prepare)
    patch(undo, module.Accelerator, "Accelerator.clip_grad_norm_", _clip_norm)
    patch(undo, module.Accelerator, "Accelerator.clip_grad_value_", _clip_value)
    patch(undo, module.Accelerator, "Accelerator.save_state", _after_an_owed_step)
    patch(undo, module.Accelerator, "Accelerator.get_state_dict", _after_an_owed_step)
    patch(undo, module.Accelerator, "Accelerator.wait_for_everyone", _after_an_owed_step)
    patch(undo, module.DeepSpeedEngineWrapper, "DeepSpeedEngineWrapper.backward", _backward)
    patch(undo, module.DeepSpeedOptimizerWrapper, "DeepSpeedOptimizerWrapper.step", _step)
    patch(undo, module.DeepSpeedOptimizerWrapper, "DeepSpeedOptimizerWrapper.zero_grad", _zero_grad)


def _script_step(accelerator: Any) -> ScriptStep | None:
    wrapper = getattr(accelerator, "deepspeed_engine_wrapped", None)
    return None if wrapper is None else ScriptStep.of(wrapper.engine)


def _prepare(prepare: Callable[..., Any], accelerator: Any, *args: Any) -> Any:
    plugin = accelerator.deepspeed_plugin
    config = plugin.deepspeed_config
    if not will_be_patched(config):
        return prepare(*args)
    # A Trainer has already filled in its `max_grad_norm`, and refuses any other number.
    is_trainers = hasattr(plugin.hf_ds_config, "trainer_config_process")
    is_a_default = vars(plugin).setdefault(
        _IS_A_DEFAULT, is_trainers or config.get("gradient_clipping", "auto") == "auto"
    )
    given = next((value for value in args if isinstance(value, Optimizer)), None)
    model = next((value for value in args if isinstance(value, torch.nn.Module)), None)
    if given is not None and model is not None:
        _refuse_other_parameters(given, model)
    if given is not None and not _is_plain_adam(given):
        # With offload, accelerate would put DeepSpeed's Adam in the place of any optimizer.
        config.setdefault("zero_force_ds_cpu_optimizer", False)
    prepared = prepare(*args)
    for script in filter(None, map(ScriptStep.of, prepared)):
        script.adopt(is_a_default, lambda: accelerator.sync_gradients)
        if given is not None and script.engine.basic_optimizer is not given:
            script.engine.basic_optimizer.register_load_state_dict_post_hook(partial(_share_groups, given))
    return prepared


def _refuse_other_parameters(optimizer: Optimizer, model: torch.nn.Module) -> None:
    own = set(map(id, module_tree.as_deepspeed_sees(model)))
    others = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in own and p.requires_grad]
    if not all(map(is_sharded, others)):
        raise Zero3CkptError(
            "The optimizer has a parameter that is no part of the model, which ZeRO-3 cannot train. Make it an "
            "attribute of the model, or put both into one module."
        )


def _is_plain_adam(optimizer: Optimizer) -> bool:
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    has_options = any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
    return is_adam and not has_options


def _share_groups(given: Optimizer, replacement: Optimizer) -> None:
    """A load makes new groups, which a scheduler of the given optimizer would no longer reach."""
    given.param_groups = replacement.param_groups


def _backward(backward: Callable[..., Any], wrapper: Any, loss: Any, sync_gradients: bool = True, **kwargs: Any) -> Any:
    run = partial(backward, loss, sync_gradients=sync_gradients, **kwargs)
    script = ScriptStep.of(wrapper.engine)
    return run() if script is None else script.backward(run, sync_gradients)


def _step(step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    script = ScriptStep.of(optimizer.optimizer)
    if script is None:
        return step(*args, **kwargs)
    closure = kwargs.get("closure", args[0] if args else None)
    if closure is not None and optimizer.gradient_state.sync_gradients:
        with torch.enable_grad():
            closure()
    return script.step()


def _zero_grad(zero_grad: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    script = ScriptStep.of(optimizer.optimizer)
    if script is None:
        return zero_grad(*args, **kwargs)
    return script.zero_grad()


def _clip_norm(clip: Callable[..., Any], accelerator: Any, parameters: Any, max_norm: Any, norm_type: Any = 2) -> Any:
    script = _script_step(accelerator)
    if script is None or not script.clipping.sees_all_gradients():
        return clip(parameters, max_norm, norm_type)
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not script.has_gradients() and any(map(is_sharded, parameters)):
        return clip(parameters, max_norm, norm_type)  # The step has been taken, and this gives its norm.
    # Inside an accumulation, DDP would clip each rank's own gradient, which ZeRO-3 does not keep. And to a script for
    # DeepSpeed, a limit of 0 means none.
    limit = float(max_norm) if accelerator.sync_gradients and max_norm else math.inf
    return script.clipping.clip(parameters, limit, float(norm_type))


def _clip_value(clip: Callable[..., Any], accelerator: Any, parameters: Any, clip_value: Any) -> Any:
    if _script_step(accelerator) is None:
        return clip(parameters, clip_value)
    if accelerator.sync_gradients:
        torch.nn.utils.clip_grad_value_(parameters, clip_value)
    return None


def _after_an_owed_step(method: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (script := _script_step(accelerator)) is not None:
        script.first_step.pay()
    return method(*args, **kwargs)
