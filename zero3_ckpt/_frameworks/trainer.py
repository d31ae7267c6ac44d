"""Wraps the DeepSpeed branches of transformers' Trainer, for jobs under ZeRO-3."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from zero3_ckpt._compat import module_tree
from zero3_ckpt._errors import Zero3CkptError
from zero3_ckpt._frameworks.script_step import ScriptStep, will_be_patched
from zero3_ckpt._patches import patch, patch_item

MODULE = "transformers.trainer"
CLASS = "Trainer"
RELEASES = "4.49 to 5.27"
# Each name in that module, with the parameters that it has to have.
EXPECTED = {
    "deepspeed_init": ["trainer", "num_training_steps", "inference"],
    "Trainer._inner_training_loop": [],
    "Trainer.create_optimizer": [],
    "Trainer.save_model": [],
}
LOSS = (
    "the Trainer drops an optimizer that you give it, saves an adapter without resized embeddings, and cannot train "
    "after evaluate() or train(), as on stock DeepSpeed"
)
_SECTIONS = "_zero3_ckpt_sections"  # The attribute of the Trainer's config in which `_restore_sections` keeps them.
_EARLIER_RUN = "_zero3_ckpt_earlier_run"
_IS_GIVEN = "_zero3_ckpt_optimizer_is_given"


@dataclass
class _EarlierRun:
    """What accelerate knew of the engine that an earlier `train()` has left."""

    engine_wrapper: Any
    optimizer: Any


def wrap(undo: ExitStack, module: Any) -> None:
    patch(undo, module, "trainer.deepspeed_init", _init)
    patch(undo, module.Trainer, "Trainer._inner_training_loop", _train)
    patch(undo, module.Trainer, "Trainer.save_model", _save_model)


def _config(trainer: Any) -> Any:
    return trainer.accelerator.state.deepspeed_plugin.hf_ds_config


def _is_ours(trainer: Any) -> bool:
    """Each new `TrainingArguments` resets accelerate's state, which then has no plugin."""
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None) if trainer.is_deepspeed_enabled else None
    return plugin is not None and will_be_patched(_config(trainer).config)


# Training again


def _train(train: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The loop begins by destroying the engine, and with it the optimizer's state, which DDP keeps."""
    wrapper = getattr(trainer.accelerator, "deepspeed_engine_wrapped", None)
    if wrapper is None or ScriptStep.of(wrapper.engine) is None:
        return train(*args, **kwargs)
    vars(trainer)[_EARLIER_RUN] = _EarlierRun(wrapper, trainer.accelerator._optimizers[0])
    trainer.accelerator.deepspeed_engine_wrapped = None
    return train(*args, **kwargs)


def _goes_on(trainer: Any, earlier: _EarlierRun) -> bool:
    """Hands the earlier engine back to accelerate if it still fits, and otherwise destroys it."""
    engine = earlier.engine_wrapper.engine
    is_unchanged = engine.module is trainer.model and trainer.optimizer is earlier.optimizer
    # A scheduler that the engine steps has run out, and only a new engine gets a new one.
    if is_unchanged and engine.lr_scheduler is None:
        trainer.create_optimizer()  # A subclass may make a new one for each run.
        if trainer.optimizer is earlier.optimizer:
            trainer.accelerator.deepspeed_engine_wrapped = earlier.engine_wrapper
            trainer.accelerator._models.append(engine)
            trainer.accelerator._optimizers.append(earlier.optimizer)
            engine.optimizer.zero_grad()  # The earlier run may have been interrupted inside an accumulation.
            return True
    engine.destroy()
    return False


def _forget_the_destroyed_engine(trainer: Any) -> None:
    engine, trainer.deepspeed = trainer.deepspeed, None
    if trainer.model_wrapped is engine:
        trainer.model_wrapped = trainer.model
    if _belongs_to_an_engine(trainer.optimizer) and not vars(trainer).get(_IS_GIVEN):
        trainer.optimizer = None
    if engine.lr_scheduler is not None:
        trainer.lr_scheduler = None
    # sentence-transformers keeps the engine in its loss, and would go on calling it.
    patch_item(None, engine, "destroyed_engine.forward", lambda *args, **kwargs: trainer.model_wrapped(*args, **kwargs))


# The optimizer and the scheduler


def _init(init: Callable[..., Any], trainer: Any, num_training_steps: int, inference: bool = False) -> Any:
    """Runs before each new engine. Returns the optimizer and the scheduler for it."""
    if not _is_ours(trainer):
        return init(trainer, num_training_steps, inference=inference)
    config = _config(trainer).config
    _restore_sections(_config(trainer))
    if inference:
        config.pop("scheduler", None)
        return init(trainer, num_training_steps, inference=True)
    earlier = vars(trainer).pop(_EARLIER_RUN, None)
    if earlier is not None and _goes_on(trainer, earlier):
        return trainer.optimizer, trainer.lr_scheduler
    if trainer.deepspeed is not None:
        _forget_the_destroyed_engine(trainer)
    given, given_scheduler = trainer.optimizer, trainer.lr_scheduler
    vars(trainer)[_IS_GIVEN] = given is not None and "optimizer" not in config
    if "optimizer" in config:
        return init(trainer, num_training_steps)
    if _belongs_to_an_engine(given):
        raise Zero3CkptError(
            "The Trainer's optimizer belongs to an earlier engine, which has sharded its state. Set trainer.optimizer "
            "to a new one. To keep the state, resume from a checkpoint of that run."
        )

    def create_optimizer(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal given_scheduler
        trainer.optimizer = given  # The Trainer has just set it to None.
        created = create(*args, **kwargs)
        given_scheduler = trainer.lr_scheduler  # A subclass may have made one too.
        return trainer.optimizer if created is None else created

    with ExitStack() as undo:
        patch(undo, trainer, "trainer.create_optimizer", create_optimizer)
        optimizer, scheduler = init(trainer, num_training_steps)
    # Without a scheduler the loop makes one, as under DDP. By then a subclass may have made another optimizer.
    return optimizer, scheduler if "scheduler" in config else given_scheduler


def _belongs_to_an_engine(optimizer: Any) -> bool:
    return type(optimizer).__name__ == "DeepSpeedOptimizerWrapper"


def _restore_sections(config: Any) -> None:
    """A run fills in its number of steps, an engine takes options out, and an evaluation deletes the optimizer."""
    sections = {name: config.config[name] for name in ("optimizer", "scheduler") if name in config.config}
    first = vars(config).setdefault(_SECTIONS, copy.deepcopy(sections))
    config.config.update(copy.deepcopy(first))


# Saving


def _save_model(save: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(trainer, "deepspeed"):  # Some subclasses skip the Trainer's constructor.
        return save(*args, **kwargs)
    model = getattr(trainer.model, "_orig_mod", trainer.model)  # torch.compile may have wrapped it.
    with ExitStack() as undo:
        # Only the branch for DDP does without an engine.
        if (trainer.deepspeed is None and _is_ours(trainer)) or _is_unloaded(model, trainer.deepspeed):
            patch_item(undo, trainer, "trainer.is_deepspeed_enabled", False)
        elif hasattr(trainer.deepspeed, "_zero3_ckpt") and hasattr(type(model), "get_base_model"):
            patch(undo, model, "peft_model.save_pretrained", partial(_with_frozen_weights, model))
        return save(*args, **kwargs)


def _is_unloaded(model: Any, engine: Any) -> bool:
    """After `trainer.model = trainer.model.merge_and_unload()`, the engine still has the names of peft's wrapper."""
    has_adapter = hasattr(engine, "_zero3_ckpt") and hasattr(type(engine.module), "get_base_model")
    return has_adapter and engine.module.get_base_model() is model


def _with_frozen_weights(model: Any, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """peft chooses what to save, such as resized embeddings. As lazy views, those that it leaves out cost nothing."""
    if trained := kwargs.get("state_dict"):
        frozen = {name: weight.detach() for name, weight in module_tree.every_name(model) if not weight.requires_grad}
        kwargs["state_dict"] = frozen | trained
    with torch.no_grad():  # peft calls a prompt encoder here, and only a call without gradients can be made alone.
        return save(*args, **kwargs)
