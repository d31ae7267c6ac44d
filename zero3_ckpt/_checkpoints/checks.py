"""Compares the saved job with this one, before anything is loaded."""

import warnings
from typing import Any

from zero3_ckpt._checkpoints.checkpoint import Checkpoint
from zero3_ckpt._checkpoints.layout import Layout
from zero3_ckpt._checkpoints.optimizer_state import WEIGHTS_ONLY_REMEDY
from zero3_ckpt._compat import engines
from zero3_ckpt._errors import Zero3CkptError, Zero3CkptWarning


def is_cut_alike(saved: Layout, current: Layout) -> bool:
    """Whether copying each saved flat tensor whole, as DeepSpeed does, puts every weight in its place."""
    if saved.ranks != current.ranks or list(map(len, saved.sub_groups)) != list(map(len, current.sub_groups)):
        return False
    for saved_name, name in zip(saved.places, current.places, strict=True):
        is_renamed = saved_name not in current.shapes and name not in saved.shapes
        if saved.shapes[saved_name] != current.shapes[name] or (saved_name != name and not is_renamed):
            return False
    return True


def check_shapes(saved: Layout, current: Layout) -> None:
    for name, shape in current.shapes.items():
        if name in saved.shapes and saved.shapes[name] != shape:
            raise _another_model(f"its {name} has the shape {tuple(saved.shapes[name])}, not {tuple(shape)}")


def check_names(saved: Layout, current: Layout, loads_optimizer: bool) -> None:
    """Other missing and unexpected names are for `load_state_dict` to judge, under `load_module_strict`."""
    if saved.shapes and not saved.shapes.keys() & current.shapes.keys():
        raise _another_model(f"it has none of this one's parameters, but others such as {next(iter(saved.shapes))}")
    if not loads_optimizer:
        return
    for name in saved.places:
        if name not in current.shapes:
            raise _another_model(f"it has {name}, which this one lacks")
    for name in current.places:
        if name in saved.frozen:
            raise Zero3CkptError(
                f"{name} is trained now, but was not in the saved job, so the checkpoint has no optimizer state for "
                f"it. {WEIGHTS_ONLY_REMEDY}"
            )
        if name not in saved.places:
            raise _another_model(f"it lacks {name}")


def _another_model(cause: str) -> Zero3CkptError:
    return Zero3CkptError(f"The checkpoint is of another model: {cause}. Build the model as the saved job did.")


def warn_of_unsaved_parameters(saved: Layout, current: Layout, model_states: dict[str, Any]) -> None:
    """Stock DeepSpeed saves the parameters that its optimizer has and those that are frozen, and no others."""
    if model_states.get("frozen_param_shapes") is None:
        return  # The saved job asked to leave out all that it did not train.
    unsaved = [name for name in current.shapes if name in model_states["module"] and name not in saved.shapes]
    if unsaved:
        warnings.warn(
            f"The checkpoint has no values for {len(unsaved)} of the parameters, such as {unsaved[0]}, so they keep "
            "their present ones. In the saved job they were neither frozen nor in the optimizer. Stock DeepSpeed, and "
            "zero3_ckpt before 0.6.0, do not save such parameters.",
            Zero3CkptWarning,
            stacklevel=2,
        )


def warn_if_batch_size_changed(engine: engines.Engine, checkpoint: Checkpoint) -> None:
    saved = _saved_batch_size(engine, checkpoint)
    if saved > 0 and saved != engine.train_batch_size():
        warnings.warn(
            f"The global batch size has changed from {saved} on {checkpoint.layout.ranks} ranks to "
            f"{engine.train_batch_size()} on {checkpoint.ranks}, so training will not follow the course of the saved "
            "job. To keep it, change the batch size of each rank or the gradient accumulation steps.",
            Zero3CkptWarning,
            stacklevel=2,
        )


def _saved_batch_size(engine: engines.Engine, checkpoint: Checkpoint) -> int:
    config = checkpoint.config
    if not isinstance(config, dict):
        # A job that gave its config as a path saved only that path, and a universal checkpoint has none of its own.
        stamp = checkpoint.stamp
        return stamp.global_samples // stamp.global_steps if stamp.global_steps > 0 else 0
    if config.get("train_batch_size"):
        return int(config["train_batch_size"])
    per_rank = config["train_micro_batch_size_per_gpu"] * (config.get("gradient_accumulation_steps") or 1)
    per_rank_now = engine.train_micro_batch_size_per_gpu() * engine.gradient_accumulation_steps()
    # This is a proportion because, under sequence parallelism, several ranks share one batch.
    return int(engine.train_batch_size() * per_rank * checkpoint.layout.ranks // (per_rank_now * checkpoint.ranks))
