"""Wraps accelerate's DeepSpeed branches. Each wrapper passes any engine but a patched one on to the original."""

import functools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from zero3_ckpt._core.param import is_sharded, weight_of
from zero3_ckpt._frameworks import preparing
from zero3_ckpt._frameworks.script_step import ScriptStep, script_step_of
from zero3_ckpt._patches import patch

MODULE = "accelerate.accelerator"
CLASS = "Accelerator"
RELEASES = "1.8 to 1.16"
# Each name in that module, with the parameters that it has to have.
EXPECTED = {
    "Accelerator._prepare_deepspeed": [],
    "Accelerator.clip_grad_norm_": ["parameters", "max_norm", "norm_type"],
    "Accelerator.clip_grad_value_": ["parameters", "clip_value"],
    "Accelerator.wait_for_everyone": [],
    "load_accelerator_state": ["input_dir", "models", "optimizers", "schedulers"],
    "map_pytorch_optim_to_deepspeed": ["optimizer"],
    "DeepSpeedEngineWrapper.backward": ["loss", "sync_gradients"],
    "DeepSpeedOptimizerWrapper.step": [],
    "DeepSpeedOptimizerWrapper.zero_grad": [],
}
LOSS = (
    "accelerator.backward takes the step, as on stock DeepSpeed, so clip_grad_norm_, accumulating by hand, skipping a "
    "batch and changes to .grad have no effect"
)


def wrap(undo: ExitStack, module: Any) -> None:
    patch(undo, module.Accelerator, "Accelerator._prepare_deepspeed", preparing.prepare_deepspeed)
    patch(undo, module.Accelerator, "Accelerator.clip_grad_norm_", _clip_norm)
    patch(undo, module.Accelerator, "Accelerator.clip_grad_value_", _clip_value)
    patch(undo, module.Accelerator, "Accelerator.wait_for_everyone", _after_an_owed_step)
    patch(undo, module, "accelerator.load_accelerator_state", preparing.load_state)
    patch(undo, module.DeepSpeedEngineWrapper, "DeepSpeedEngineWrapper.backward", _backward)
    patch(undo, module.DeepSpeedOptimizerWrapper, "DeepSpeedOptimizerWrapper.step", _step)
    patch(undo, module.DeepSpeedOptimizerWrapper, "DeepSpeedOptimizerWrapper.zero_grad", _zero_grad)


def _backward(backward: Callable[..., Any], wrapper: Any, loss: Any, sync_gradients: bool = True, **kwargs: Any) -> Any:
    run = functools.partial(backward, loss, sync_gradients=sync_gradients, **kwargs)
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
    if script_step_of(accelerator) is None:
        return clip(parameters, max_norm, norm_type)
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    script = _owner_of(parameters, accelerator)
    if not script.clipping.sees_all_gradients():
        return clip(parameters, max_norm, norm_type)
    if not script.has_gradients() and any(map(is_sharded, parameters)):
        return clip(parameters, max_norm, norm_type)  # The step has been taken, and this gives its norm.
    # Inside an accumulation, DDP would clip each rank's own gradient, which ZeRO-3 does not keep. And to a script for
    # DeepSpeed, a limit of 0 means none.
    limit = float(max_norm) if accelerator.sync_gradients and max_norm else math.inf
    return script.clipping.clip(parameters, limit, float(norm_type))


def _owner_of(parameters: list[Any], accelerator: Any) -> Any:
    """A script with two Accelerators may clip the second's model through the first."""
    optimizers = (optimizer for p in parameters if is_sharded(p) for optimizer in weight_of(p).trained_by.values())
    with_gradients = (script for script in map(ScriptStep.of, optimizers) if script and script.has_gradients())
    return next(with_gradients, script_step_of(accelerator))


def _clip_value(clip: Callable[..., Any], accelerator: Any, parameters: Any, clip_value: Any) -> Any:
    if script_step_of(accelerator) is None:
        return clip(parameters, clip_value)
    if accelerator.sync_gradients:
        torch.nn.utils.clip_grad_value_(parameters, clip_value)
    return None


def _after_an_owed_step(method: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (script := script_step_of(accelerator)) is not None:
        script.first_step.take_owed_step()
    return method(*args, **kwargs)
