"""Has accelerate prepare and load optimizers and schedulers as it does for DDP. `accelerate.py` installs these."""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import MethodType
from typing import Any

from deepspeed.ops.adam import DeepSpeedCPUAdam
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zero3_ckpt._compat import module_tree
from zero3_ckpt._core.param import is_sharded
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning
from zero3_ckpt._frameworks.script_step import ScriptStep, script_step_of, will_be_patched
from zero3_ckpt._patches import patch, patch_item

# DeepSpeed's own optimizers for the host do the job of these, some of which run only on a GPU.
_WITH_A_STAND_IN = re.compile(r"(Paged|Fused)?AdamW?(8bit|32bit)?|(Paged)?Lion32bit")
_IS_A_DEFAULT = "_zero3_ckpt_clipping_is_a_default"  # It is on the plugin, whose config is filled in only once.
_IS_UNPREPARED_ON_STOCK = "_zero3_ckpt_is_unprepared_on_stock"  # It is on a scheduler.


def prepare_deepspeed(prepare: Callable[..., Any], accelerator: Any, *args: Any) -> Any:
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
    return tuple(
        _prepare_scheduler(accelerator, old) if _is_in(schedulers, old) else new
        for old, new in zip(args, prepared, strict=True)
    )


def _prepare_scheduler(accelerator: Any, scheduler: LRScheduler) -> Any:
    if script_step_of(accelerator) is None:
        return scheduler
    prepared = accelerator.prepare_scheduler(scheduler)
    setattr(prepared, _IS_UNPREPARED_ON_STOCK, True)
    return prepared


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
    with ExitStack() as undo:
        patch(undo, sys.modules["accelerate.accelerator"], "accelerator.map_pytorch_optim_to_deepspeed", _stand_in_for)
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


def _stand_in_for(make_stand_in: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
    """accelerate knows only two classes that decouple their weight decay, and would turn any other's into L2."""
    stand_in = make_stand_in(optimizer)
    is_adamw = getattr(optimizer, "adam_w_mode", "AdamW" in type(optimizer).__name__)
    is_decoupled = is_adamw or optimizer.defaults.get("decoupled_weight_decay")
    if is_decoupled and isinstance(stand_in, DeepSpeedCPUAdam) and not stand_in.adam_w_mode:
        return DeepSpeedCPUAdam(optimizer.param_groups, adamw_mode=True)
    return stand_in


def _link_to_its_stand_in(given: Optimizer, engine: Any) -> None:
    """The script may go on stepping and scheduling the optimizer that it gave."""

    @functools.wraps(given.step)
    def step(_: Optimizer, closure: Any = None) -> Any:
        return engine.basic_optimizer.step(closure)

    def share_groups(stand_in: Optimizer) -> None:
        given.param_groups = stand_in.param_groups

    patch_item(None, given, "replaced_optimizer.step", MethodType(step, given))
    engine.basic_optimizer.register_load_state_dict_post_hook(share_groups)  # A load makes new groups.


def load_state(
    load: Callable[..., Any], folder: Any, models: Any, optimizers: Any, schedulers: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Without the patch, a job has saved only the scheduler that was prepared beside the model."""
    saved = len(list(Path(folder).glob("scheduler*.bin")))
    unsaved = schedulers[saved:]
    if unsaved and all(hasattr(scheduler, _IS_UNPREPARED_ON_STOCK) for scheduler in unsaved):
        warnings.warn(
            f"{folder} has no state for the last {len(unsaved)} of your schedulers, which keep the state that they "
            "have. Stock DeepSpeed saves only the one that is prepared beside the model. Advance them yourself.",
            Zero3CkptWarning,
            stacklevel=1,
        )
        schedulers = schedulers[:saved]
    return load(folder, models, optimizers, schedulers, *args, **kwargs)
