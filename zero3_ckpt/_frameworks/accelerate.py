"""Wraps accelerate's DeepSpeed branches. Each wrapper passes any engine but a patched one on to the original."""

import functools
import math
import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zero3_ckpt._compat import module_tree
from zero3_ckpt._core.param import is_sharded, weight_of
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._frameworks.script_step import ScriptStep, will_be_patched
from zero3_ckpt._patches import patch, patch_item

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
    "load_accelerator_state": ["input_dir", "models", "optimizers", "schedulers"],
    "DeepSpeedEngineWrapper.backward": ["loss", "sync_gradients"],
    "DeepSpeedOptimizerWrapper.step": [],
    "DeepSpeedOptimizerWrapper.zero_grad": [],
}
LOSS = (
    "accelerator.backward takes the step, as on stock DeepSpeed, so clip_grad_norm_, accumulating by hand, skipping a "
    "batch and changes to .grad have no effect"
)
# DeepSpeed's own optimizers for the host do the job of these, some of which run only on a GPU.
_WITH_A_STAND_IN = re.compile(r"(Paged|Fused)?AdamW?(8bit|32bit)?|(Paged)?Lion32bit")
_IS_A_DEFAULT = "_zero3_ckpt_clipping_is_a_default"  # It is on the plugin, whose config is filled in only once.


def wrap(undo: ExitStack, module: Any) -> None:
    patch(undo, module.Accelerator, "Accelerator._prepare_deepspeed", _prepare)
    patch(undo, module.Accelerator, "Accelerator.clip_grad_norm_", _clip_norm)
    patch(undo, module.Accelerator, "Accelerator.clip_grad_value_", _clip_value)
    patch(undo, module.Accelerator, "Accelerator.save_state", _after_an_owed_step)
    patch(undo, module.Accelerator, "Accelerator.get_state_dict", _after_an_owed_step)
    patch(undo, module.Accelerator, "Accelerator.wait_for_everyone", _after_an_owed_step)
    patch(undo, module, "accelerator.load_accelerator_state", _load)
    patch(undo, module.DeepSpeedEngineWrapper, "DeepSpeedEngineWrapper.backward", _backward)
    patch(undo, module.DeepSpeedOptimizerWrapper, "DeepSpeedOptimizerWrapper.step", _step)
    patch(undo, module.DeepSpeedOptimizerWrapper, "DeepSpeedOptimizerWrapper.zero_grad", _zero_grad)


def _script_step(accelerator: Any) -> ScriptStep | None:
    wrapper = getattr(accelerator, "deepspeed_engine_wrapped", None)
    return None if wrapper is None else ScriptStep.of(wrapper.engine)


# Preparing


def _prepare(prepare: Callable[..., Any], accelerator: Any, *args: Any) -> Any:
    if not will_be_patched(accelerator.deepspeed_plugin.deepspeed_config):
        return prepare(*args)
    schedulers = [value for value in args if isinstance(value, LRScheduler)]
    if any(isinstance(value, nn.Module) for value in args):
        del schedulers[-1:]  # accelerate prepares only the last one, and only beside a model.
        prepared = _prepare_engine(
            prepare, accelerator, [None if _is_in(schedulers, value) else value for value in args]
        )
    else:
        prepared = prepare(*args)
    finish = accelerator.prepare_scheduler if _script_step(accelerator) else lambda scheduler: scheduler
    return tuple(finish(old) if _is_in(schedulers, old) else new for old, new in zip(args, prepared, strict=True))


def _is_in(values: list[Any], wanted: Any) -> bool:
    return any(value is wanted for value in values)


def _prepare_engine(prepare: Callable[..., Any], accelerator: Any, args: list[Any]) -> Any:
    plugin = accelerator.deepspeed_plugin
    config = plugin.deepspeed_config
    # A Trainer has already filled in its `max_grad_norm`, and refuses any other number.
    is_trainers = hasattr(plugin.hf_ds_config, "trainer_config_process")
    is_auto = config.get("gradient_clipping", "auto") == "auto"
    is_a_default = vars(plugin).setdefault(_IS_A_DEFAULT, is_trainers or is_auto)
    optimizers = [value for value in args if isinstance(value, Optimizer)]
    _check(optimizers, next(value for value in args if isinstance(value, nn.Module)))
    if not all(map(_has_a_stand_in_on_the_cpu, optimizers)):
        # With offload, accelerate would put DeepSpeed's Adam in the place of any optimizer.
        config.setdefault("zero_force_ds_cpu_optimizer", False)
    prepared = prepare(*args)
    for script in filter(None, map(ScriptStep.of, prepared)):
        script.adopt(is_a_default, lambda: accelerator.sync_gradients)
        if optimizers and script.engine.basic_optimizer is not optimizers[0]:
            _link_to_its_stand_in(optimizers[0], script.engine)
    return prepared


def _check(optimizers: list[Optimizer], model: nn.Module) -> None:
    if len(optimizers) > 1:
        raise Zero3CkptError(
            "A ZeRO-3 engine has one optimizer, so accelerate would drop all but the last. Use one with several "
            "groups, or one that wraps the others."
        )
    own = set(map(id, module_tree.as_deepspeed_sees(model)))
    given = [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]
    if any(id(parameter) not in own and parameter.requires_grad and not is_sharded(parameter) for parameter in given):
        raise Zero3CkptError(
            "The optimizer has a parameter that is no part of the model, which ZeRO-3 cannot train. Make it an "
            "attribute of the model, or put both into one module."
        )


def _has_a_stand_in_on_the_cpu(optimizer: Optimizer) -> bool:
    has_options = any(group.get("amsgrad") or group.get("maximize") for group in optimizer.param_groups)
    return bool(_WITH_A_STAND_IN.fullmatch(type(optimizer).__name__)) and not has_options


def _link_to_its_stand_in(given: Optimizer, engine: Any) -> None:
    """The script may go on stepping and scheduling the optimizer that it gave."""

    @functools.wraps(given.step)
    def step(_: Optimizer, closure: Any = None) -> Any:
        return engine.basic_optimizer.step(closure)

    def share_groups(stand_in: Optimizer) -> None:
        given.param_groups = stand_in.param_groups

    patch_item(None, given, "replaced_optimizer.step", MethodType(step, given))
    engine.basic_optimizer.register_load_state_dict_post_hook(share_groups)  # A load makes new groups.


def _load(
    load: Callable[..., Any], folder: Any, models: Any, optimizers: Any, schedulers: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Without the patch, a job has saved only the scheduler that was prepared beside the model."""
    if any(
        ScriptStep.of(inner.optimizer) for scheduler in schedulers for inner in getattr(scheduler, "optimizers", ())
    ):
        schedulers = schedulers[: len(list(Path(folder).glob("scheduler*.bin")))]
    return load(folder, models, optimizers, schedulers, *args, **kwargs)


# Training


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
    if _script_step(accelerator) is None:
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
    return next(with_gradients, _script_step(accelerator))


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
